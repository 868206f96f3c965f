"""Terminal text for a run's data, scores and noise estimate."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from datamodules import NoisyDataModule
from lightning_modules.tasks import TASKS, Task
from noisyderm.errors import format_list
from noisyderm.statistics.matrices import decode_matrix, rank_off_diagonal
from studies.runs.results.description import describe_data, describe_noise
from studies.runs.results.raters import format_raters
from studies.runs.results.record import Diagnostics, RunResult, Scores

_MAX_PRINTED_CLASSES = 12
_BASELINE_NAMES = {"single_label": "the majority class", "multi_label": "a constant answer"}
_UNTESTED_EFFECTS = {
    "single_label": "there is no mean over the classes",
    "multi_label": "the means are over the other classes",
}


def _format_near_duplicates(data: NoisyDataModule) -> list[str]:
    lines = []
    groups = data.image_list.rows["group"].to_numpy()[data.joined_pairs]
    if joined_count := (groups[:, 0] != groups[:, 1]).sum():
        lines += [f"Pairs of near-duplicates from different groups, now kept together: {joined_count:,}."]
    splits = data.find_cross_split_duplicates()[["split_a", "split_b"]]
    if len(splits):
        val_count = (splits == "val").any(axis=1).sum()
        total = f"Pairs of near-duplicates on two sides of the given split: {len(splits):,}."
        by_split = f"Between test and training: {len(splits) - val_count:,}; with validation: {val_count:,}."
        lines += [f"{total} {by_split} They inflate the scores; `audit` lists them."]
    return lines


def format_data(data: NoisyDataModule) -> str:
    summary = describe_data(data)
    lines = ["Synthetic demo data: its scores say nothing about real lesions."] if data.synthetic else []
    if data.image_list.skipped:
        lines += [format_list(data.image_list.skipped, "Left out as unusable, and listed in left_out.csv")]
    lines += [*data.notes, pd.DataFrame(summary.counts, summary.classes).T.to_string(line_width=120)]
    lines += [f"{len(data.table):,} images in {summary.groups:,} groups; the test set is {summary.test_set}."]
    if leaked := summary.leaked_test_images:
        rate = leaked / summary.images["test"]
        lines += [f"This split leaks: {leaked:,} test images ({rate:.0%}) share a lesion with training or validation."]
    lines += [f"Identical files with different labels: {', '.join(names)}" for names in summary.conflicting_copies]
    lines += _format_near_duplicates(data)
    if summary.unlabelled:
        usage = " or trained on" if data.multi_label else ", and only a loss with held-out models trains on them"
        lines += [f"Images without a label: {summary.unlabelled:,}. They are never scored{usage}."]
    if summary.verified:
        lines += [f"Verified labels, which are taken as certain: {summary.verified:,}."]
    if data.multi_label:
        lines += [f"An image may have several classes; {(data.table['label'] == '').sum():,} have none."]
    if data.noise is not None or "given_label" in data.rows:
        error_kind = "missing" if data.multi_label else "wrong"
        lines += [f"{describe_noise(data).realised_rate:.1%} of the training labels are {error_kind}."]
    return "\n".join(lines)


def format_scores(scores_by_row: dict[str, Scores], task: type[Task]) -> str:
    rows = {}
    for name, scores in scores_by_row.items():
        rows[name] = {metric: scores[metric] for metric in task.headline}
        if "balanced_rule" in scores:
            rows[name]["balanced_with_rule"] = scores["balanced_rule"]["balanced_accuracy"]
    table = pd.DataFrame(rows, dtype=float).T.to_string(float_format="{:.4f}".format, na_rep="–")
    return "\n".join([table, *format_untested(next(iter(scores_by_row.values())), task)])


def format_untested(scores: Scores, task: type[Task]) -> list[str]:
    untested = ", ".join(name for name, value in scores[task.per_class].items() if value is None)
    return [f"Not tested, for lack of images: {untested}. So {_UNTESTED_EFFECTS[task.name]}."] if untested else []


def format_rate(rate: float, interval: Sequence[float]) -> str:
    return f"{rate:.1%} (between {interval[0]:.1%} and {interval[1]:.1%})"


def format_inconclusive_estimate(interval: Sequence[float]) -> str:
    if interval[1] == 1:
        return "The labels show no relation to the images, or are too few, so the held-out models cannot judge them."
    reason = "they dispute many, and nothing shows that the mistakes are not their own"
    bounds = f"Between {interval[0]:.0%} and {interval[1]:.0%} of the labels may be wrong."
    return f"The held-out models cannot judge these labels: {reason}. {bounds}"


def format_noise_estimate(summary: Diagnostics, classes: list[str]) -> str:
    """Format the noise rate, with the whole matrix of a few classes or the largest confusions among many."""
    if "noise_rate" not in summary:
        return format_inconclusive_estimate(summary["noise_rate_interval"])
    matrix = decode_matrix(summary["noise_matrix"])
    rate = format_rate(summary["noise_rate"], summary["noise_rate_interval"])
    heading = f"Estimated noise: {rate} of the labels are wrong."
    if unscored := summary.get("unjudged_labels"):
        heading += f"\n{unscored:,} labels were not judged, and are taken as right: too few other groups share them."
    if len(classes) <= _MAX_PRINTED_CLASSES:
        table = pd.DataFrame(matrix, classes, classes).to_string(float_format="{:.2f}".format)
        return f"{heading} Rows: true class; columns: given label.\n{table}"
    table = find_largest_confusions(matrix, classes).to_string(float_format="{:.2f}".format)
    return f"{heading} The largest confusions:\n{table}"


def find_largest_confusions(matrix: np.ndarray, classes: list[str]) -> pd.DataFrame:
    """Tabulate the largest off-diagonal entries of a transition matrix."""
    pairs = rank_off_diagonal(matrix, _MAX_PRINTED_CLASSES)
    names = [f"{classes[true]} → {classes[given]}" for true, given in pairs]
    return pd.DataFrame({"share of the true class": [matrix[pair] for pair in pairs]}, names)


def format_result(result: RunResult) -> str:
    lines = []
    if "noise_rate_interval" in result.loss_diagnostics:
        lines += [format_noise_estimate(result.loss_diagnostics, result.data.classes)]
    if result.raters:
        lines += [format_raters(result.raters)]
    task = TASKS[result.task]
    baseline_score = result.compute_baseline_scores()[task.headline[0]]
    headings = {
        "val": "validation images, against their given labels (choose settings by these):",
        "test": f"test images ({_BASELINE_NAMES[result.task]} scores {baseline_score:.4f}):",
    }
    for split, by_checkpoint in result.scores_by_split.items():
        lines += [f"On {result.data.images[split]:,} {'synthetic ' if result.data.synthetic else ''}{headings[split]}"]
        rows = {f"{checkpoint} (epoch {scores['epoch'] + 1})": scores for checkpoint, scores in by_checkpoint.items()}
        lines += [format_scores(rows, task)]
    return "\n".join(lines)
