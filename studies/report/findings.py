"""The report's sentences: where the runs come from, which method leads, and what could mislead."""

from collections import Counter, defaultdict

import numpy as np

from noisyderm.statistics.differences import HIGHER, TOO_FEW, UNCLEAR
from noisyderm.statistics.matrices import decode_matrix
from studies.report.comparison import Comparison
from studies.report.forms.strings import CAPTIONS
from studies.report.run import Run
from studies.runs.results.formatting import format_untested

_VERDICT_HEADINGS = {HIGHER: "Clearly below it", UNCLEAR: "No clear difference", TOO_FEW: "Too few runs to tell"}


def describe_provenance(comparison: Comparison) -> dict[str, list[str]]:
    metadata: dict[str, list[str]] = defaultdict(list)
    for run in comparison.runs:
        result = run.result
        sizes = ", ".join(f"{count:,} {split}" for split, count in result.data.images.items())
        text = f"{comparison.datasets[run]}: {sizes}. The test set is {result.data.test_set}."
        if result.data.synthetic:
            text += " Synthetic images: these scores say nothing about real lesions."
        if leaked := result.data.leaked_test_images:
            text += f" {leaked:,} test images share a lesion with training or validation."
        mode = "frozen" if result.settings["model.frozen"] else "trained"
        versions = [f"{name} {result.versions[name]}" for name in ("noisyderm", "torch", "lightning")]
        metadata["Data"] += [text]
        metadata["Backbone"] += [f"{result.settings['model.backbone']}, {mode}, {result.epochs} epochs"]
        metadata["Hardware"] += [f"{result.hardware.devices} × {result.hardware.name}, {result.hardware.precision}"]
        metadata["Software"] += [", ".join(versions)]
    seeds = ", ".join(map(str, sorted({run.result.seed for run in comparison.runs})))
    metadata["Runs"] = [f"{len(comparison.runs)}, with seeds {seeds}"]
    return {name: list(dict.fromkeys(values)) for name, values in metadata.items()}


def compare_best_method(comparison: Comparison, noise: str, metric: str) -> tuple[str, dict[str, str]] | None:
    """Return the method with the highest mean and its verdict against each other; None unless all are comparable."""
    runs = {method: comparison.get_runs(method, noise) for method in comparison.methods}
    methods = [method for method in runs if runs[method]]
    best = max(methods, key=lambda method: float(np.mean([run.get_score(metric) for run in runs[method]])))
    leads = {method: comparison.compare_methods(best, method, noise, metric) for method in methods if method != best}
    if not leads or not all(leads.values()):
        return None
    return best, {method: lead.verdict for method, lead in leads.items() if lead}


def format_verdicts(comparison: Comparison, metric: str) -> list[str]:
    """Name the leading method of each noise setting."""
    sentences = []
    for noise in comparison.noises:
        if ranking := compare_best_method(comparison, noise, metric):
            best, verdicts = ranking
            sentences.append(f"{noise}: {best} has the highest mean.")
            for verdict, heading in _VERDICT_HEADINGS.items():
                if methods := [method for method in verdicts if verdicts[method] == verdict]:
                    sentences[-1] += f" {heading}: {'; '.join(methods)}."
    return sentences


def _find_unpredicted_classes(run: Run) -> list[int]:
    """Return the tested classes that are never predicted; none if multi-label, where that depends on a threshold."""
    counts = decode_matrix(run.result.test["last"].get("confusion", [[0]]))
    return np.flatnonzero((counts.sum(0) == 0) & (counts.sum(1) > 0)).tolist()


def collect_warnings(comparison: Comparison) -> list[str]:
    """List whatever makes a score misleading."""
    warnings = [
        f"{comparison.datasets[run]}: {line}"
        for run in comparison.runs
        for line in format_untested(run.result.test["last"], comparison.layout.task)
    ]
    if len(set(comparison.datasets.values())) > 1:
        warnings += [CAPTIONS["mixed_datasets"]]
    for (method, noise), runs in comparison.grid.items():
        title = f"{method}, {noise}"
        classes = runs[0].result.data.classes
        if counts := Counter(index for run in runs for index in _find_unpredicted_classes(run)):
            names = [f"{classes[index]} ({counts[index]} of {len(runs)} runs)" for index in sorted(counts)]
            warnings += [f"{title} never predicts {', '.join(names)}."]
        if defect := runs[0].result.legacy_defect:
            warnings += [f"{title} was begun with 0.1.0, {defect}."]
        if any(run.attacks and run.attacks.gradient_masking for run in runs):
            warnings += [f"{title}: with a saturated softmax, FGSM overstates robustness; read the margin attacks."]
    return list(dict.fromkeys(warnings))
