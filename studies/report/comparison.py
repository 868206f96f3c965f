"""Runs arranged in a grid of methods × noise settings. Runs share an entry only if they differ in the seed alone."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_modules.tasks import MultiLabel, SingleLabel, Task
from noisyderm.errors import InputError
from noisyderm.splits import merge_groups
from noisyderm.statistics.differences import Difference, compute_difference
from noisyderm.statistics.intervals import BootstrapDistribution, bootstrap_metrics
from studies.report.names import name_datasets, name_methods_and_noises
from studies.report.run import Run
from studies.runs.results.manifest import MANIFEST, StudyManifest
from studies.runs.run_directory import RunDirectory
from studies.runs.settings import AS_GIVEN, SEED


@dataclass(frozen=True)
class Layout:
    """Everything in a report that depends on the task."""

    task: type[Task]
    metrics: tuple[str, ...]  # the main metric first
    constant_model: str  # the name of the row for a model that ignores the image


_SINGLE_LABEL_METRICS = ("accuracy", "balanced_accuracy", "balanced_rule", "auroc_macro", "auroc_micro")
_LAYOUTS = {
    SingleLabel.name: Layout(SingleLabel, _SINGLE_LABEL_METRICS, "Majority class"),
    MultiLabel.name: Layout(MultiLabel, MultiLabel.headline, "Constant answer"),
}


@dataclass
class Comparison:
    title: str
    layout: Layout
    datasets: dict[Run, str]  # the name of each run's images with their true labels
    gaps: list[str]  # what is missing or left out
    grid: dict[tuple[str, str], list[Run]] = field(default_factory=dict)  # by method and noise

    def __post_init__(self) -> None:
        self.bootstrap_run = cache(self._bootstrap_run)
        self.compare_methods = cache(self._compare_methods)
        self.get_test_groups = cache(self._merge_test_groups)

    @cached_property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(method for method, _ in self.grid))

    @cached_property
    def noises(self) -> list[str]:
        return list(dict.fromkeys(noise for _, noise in self.grid))

    @cached_property
    def runs(self) -> list[Run]:
        return [run for runs in self.grid.values() for run in runs]

    @property
    def has_clean_validation(self) -> bool:
        return all(run.result.settings.get("data.clean_validation") for run in self.runs)

    def get_runs(self, method: str, noise: str) -> list[Run]:
        return self.grid.get((method, noise), [])

    def _merge_test_groups(self, identity: str) -> list[str]:
        """Merge the groups of all runs on one data set, because they are scored on the same resamples."""
        tables = [run.test_predictions[0] for run in self.datasets if run.result.data.identity == identity]
        groups, *others = map(pd.Series, dict.fromkeys(tuple(table["group"]) for table in tables))
        for links in others:
            groups = pd.Series(merge_groups(groups, links))
        return groups.tolist()

    def _bootstrap_run(self, run: Run) -> dict[str, BootstrapDistribution]:
        rows, probabilities = run.test_predictions
        target = self.layout.task.encoder.encode(rows["original_label"], run.result.data.classes)
        class_prior = run.result.test["last"].get("balanced_rule", {}).get("class_prior")
        return bootstrap_metrics(probabilities, target, self.get_test_groups(run.result.data.identity), class_prior)

    def _compare_methods(self, first: str, second: str, noise: str, metric: str) -> Difference | None:
        """Return ``first`` minus ``second``; None if a score is missing, or they were tested on different data."""
        sides = [self.get_runs(first, noise), self.get_runs(second, noise)]
        if not all(sides) or sides[0][0].result.data.identity != sides[1][0].result.data.identity:
            return None
        if any(np.isnan(run.get_score(metric)) for runs in sides for run in runs):
            return None
        scores = {run: (run.get_score(metric), self.bootstrap_run(run)[metric]) for runs in sides for run in runs}
        return compute_difference(*({run.result.seed: scores[run] for run in runs} for runs in sides))


def _find_trial_runs(directory: Path, manifest: StudyManifest) -> tuple[list[Run], list[str]]:
    """Return the runs of a study's trials, and the gaps."""
    runs = []
    gaps = []
    for trial in manifest.trials:
        title = ", ".join(f"seed {label}" if axis == SEED else label for axis, label in trial.labels.items())
        finished = RunDirectory.find_finished(directory / trial.directory)
        if finished is None:
            gaps.append(f"Missing: {title}.")
            continue
        runs.append(Run(finished, finished.read_result(), trial.labels))
        if trial.attack and not finished.attacks.exists():
            gaps.append(f"Missing: the attack on {title}.")
    if stale_count := sum(run.result.exists() for run in RunDirectory.find_all(directory)) - len(runs):
        gaps.append(f"Left out: {stale_count} finished runs here that are not trials of the current study.")
    return runs, gaps


def _find_runs(directory: Path) -> tuple[list[Run], list[str]]:
    """Return the finished runs, those without added noise first, and the gaps."""
    started = RunDirectory.find_all(directory)
    runs = [Run(run, run.read_result()) for run in started if run.result.exists()]
    runs.sort(key=lambda run: (run.result.noise.name not in ("clean", AS_GIVEN), run.result.noise.name))
    return runs, [f"Unfinished: {run.path.relative_to(directory)}." for run in started if not run.result.exists()]


def build_comparison(directory: Path) -> Comparison:
    if not directory.is_dir():
        raise InputError(f"The directory {directory} does not exist")
    manifest = StudyManifest.read(directory / MANIFEST) if (directory / MANIFEST).exists() else None
    runs, gaps = _find_trial_runs(directory, manifest) if manifest else _find_runs(directory)
    if not runs:
        raise InputError(f"There is no finished run under {directory}")
    if len({run.result.task for run in runs}) > 1:
        raise InputError(f"{directory} holds both single-label and multi-label runs; report each kind separately")
    datasets = name_datasets({run: run.result.data.identity for run in runs})
    title = manifest.name if manifest else directory.resolve().name
    comparison = Comparison(title, _LAYOUTS[runs[0].result.task], datasets, gaps)
    for run, (method, noise) in zip(runs, name_methods_and_noises(datasets), strict=True):
        replicates = comparison.grid.setdefault((method, noise), [])
        if any(other.result.seed == run.result.seed for other in replicates):  # it would shrink the variance
            path = run.directory.path.relative_to(directory)
            comparison.gaps.append(f"Left out: {path}, which repeats a seed of {method}, {noise}.")
        else:
            replicates.append(run)
    if not manifest:
        keys = product(comparison.methods, comparison.noises)
        comparison.gaps += [f"Missing: {', '.join(key)}." for key in keys if key not in comparison.grid]
    return comparison
