"""The report's tables of scores, differences and attacks."""

from collections import defaultdict
from dataclasses import astuple
from itertools import combinations, product

import numpy as np
import pandas as pd

from noisyderm.statistics.differences import HIGHER
from studies.report.comparison import Comparison
from studies.report.findings import compare_best_method
from studies.report.forms.strings import ATTACK_NAMES, CAPTIONS, METRIC_DEFINITIONS, METRIC_TITLES
from studies.report.forms.tables import Table
from studies.report.run import Run


def _format_number(value: float, metric: str, sign: str = "") -> str:
    text = f"{value:{sign}.4f}" if metric.startswith("auroc") else f"{100 * value:{sign}.1f}"
    return "–" if np.isnan(value) else text.replace("-", "−")


def _format_mean(values: list[float], interval: list[float] | None, metric: str) -> str:
    """Format the mean with the standard deviation, or a single value with its ``interval``."""
    mean = _format_number(float(np.mean(values)), metric)
    if np.isnan(values).any():
        return mean
    if len(values) > 1:
        return f"{mean} ± {_format_number(float(np.std(values, ddof=1)), metric)}"
    return f"{mean} [{', '.join(_format_number(bound, metric) for bound in interval)}]" if interval else mean


def _format_runs(comparison: Comparison, runs: list[Run], metric: str, split: str) -> str:
    if not runs:
        return "missing"
    has_interval = len(runs) == 1 and split == "test"
    interval = comparison.bootstrap_run(runs[0])[metric].compute_interval() if has_interval else None
    text = _format_mean([run.get_score(metric, "last", split) for run in runs], interval, metric)
    best = float(np.mean([run.get_score(metric, "best", split) for run in runs]))
    shows_best = metric == comparison.layout.metrics[0] and not np.isnan(best)
    return f"{text} ({_format_number(best, metric)})" if shows_best else text


def _describe_images(comparison: Comparison, split: str) -> str:
    counts = {comparison.datasets[run]: run.result.data.images[split] for run in comparison.runs}
    kind = "validation" if split == "val" else split
    return " and ".join(f"the {count:,} {kind} images of {name}" for name, count in counts.items())


def _format_caption(comparison: Comparison, metric: str, split: str) -> str:
    unit = "From 0 to 1" if metric.startswith("auroc") else "In percent"
    images = _describe_images(comparison, split)
    sentences = [METRIC_DEFINITIONS.get(metric), f"{unit}, on {images}, at the last epoch."]
    if split == "val":
        is_clean = comparison.has_clean_validation
        labels = "labels, to which no noise was added" if is_clean else "given labels, which may be partly wrong"
        sentences.append(f"Scored against their {labels}: choose settings by these.")
    seed_counts = set(map(len, comparison.grid.values()))
    if counts := sorted(seed_counts - {1}):
        count_range = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        sentences.append(f"Mean ± standard deviation over {count_range} seeds.")
    if split == "test" and 1 in seed_counts:
        sentences.append("Square brackets: the 95% interval of a single run, from resampling the test set by group.")
    if metric == comparison.layout.metrics[0]:
        sentences.append("Round brackets: the score at the epoch that was best on validation.")
    return " ".join(filter(None, sentences))


def build_metric_table(comparison: Comparison, metric: str, split: str = "test") -> Table:
    noises = comparison.noises
    layout = comparison.layout
    caption = _format_caption(comparison, metric, split)
    rows = [
        [method, *(_format_runs(comparison, comparison.get_runs(method, noise), metric, split) for noise in noises)]
        for method in comparison.methods
    ]
    if split == "val":
        return Table(f"val_{metric}", f"{METRIC_TITLES[metric]} on validation", caption, ["", *noises], rows)
    datasets = {comparison.datasets[run]: run.result for run in comparison.runs}
    for dataset, result in datasets.items():
        name = f"{layout.constant_model} on {dataset}" if len(datasets) > 1 else layout.constant_model
        score = result.compute_baseline_scores().get(metric, np.nan)
        rows.append([name, *[_format_number(score, metric)] * len(noises)])
    bold = set()
    for column, noise in enumerate(noises, start=1):
        ranking = compare_best_method(comparison, noise, metric)
        if ranking and set(ranking[1].values()) == {HIGHER}:
            bold.add((comparison.methods.index(ranking[0]), column))
    if bold:
        caption += " Bold: ahead of every other method, by a paired 95% interval over seeds and test images."
    caption += f" {layout.constant_model}: a model that ignores the image."
    return Table(metric, METRIC_TITLES[metric], caption, ["", *noises], rows, bold)


def build_difference_table(comparison: Comparison, metric: str, baseline: str) -> Table | None:
    def format_difference(method: str, noise: str) -> str:
        if (difference := comparison.compare_methods(method, baseline, noise, metric)) is None:
            return "–"
        mean, low, high = (_format_number(value, metric, "+") for value in difference.mean_and_bounds)
        separator = "\n" if metric.startswith("auroc") else " "
        return f"{mean}{separator}[{low}, {high}]\n{difference.verdict}"

    methods = [method for method in comparison.methods if method != baseline]
    rows = [[method, *(format_difference(method, noise) for noise in comparison.noises)] for method in methods]
    if all(text == "–" for row in rows for text in row[1:]):
        return None
    unit = "" if metric.startswith("auroc") else ", in percentage points"
    caption = CAPTIONS["differences"].format(baseline=baseline, unit=unit, images=_describe_images(comparison, "test"))
    if any(len(runs) == 1 for runs in comparison.grid.values()):
        caption += " For a single run it covers the test images alone."
    if any("–" in row for row in rows):
        caption += " A dash: a score is missing, or the two differ in their images, labels or split."
    title = f"{METRIC_TITLES[metric]}: differences"
    return Table(f"{metric}_differences", title, caption, ["", *comparison.noises], rows)


def build_attack_table(comparison: Comparison) -> Table | None:
    by_subset = defaultdict(list)
    for (method, noise), runs in comparison.grid.items():
        for attacks in filter(None, (run.attacks for run in runs)):
            by_subset[method, noise, attacks.images, attacks.settings.seed].append(attacks)
    rows = []
    for (method, noise, image_count, _), results in by_subset.items():
        accuracies = {name: [attacks.accuracy[name] for attacks in results] for name in ATTACK_NAMES}
        cells = [_format_mean(values, results[0].interval_95[name], "accuracy") for name, values in accuracies.items()]
        rows.append([f"{method}, {noise}", str(image_count), *cells])
    caption = CAPTIONS["attacks"].format(images=_describe_images(comparison, "test"))
    header = ["", "Images", *ATTACK_NAMES.values()]
    return Table("attacks", "Accuracy under attack", caption, header, rows) if rows else None


def build_run_frame(comparison: Comparison) -> pd.DataFrame:
    """List every run's scores, unrounded."""
    columns = {}
    for split, checkpoint, metric in product(("test", "val"), ("last", "best"), comparison.layout.metrics):
        columns[f"{split}_{metric}_{checkpoint}".removeprefix("test_")] = (metric, checkpoint, split)
    return pd.DataFrame(
        {"method": method, "noise": noise, "seed": run.result.seed, "run": run.directory.path.name}
        | {column: run.get_score(*key) for column, key in columns.items()}
        for (method, noise), runs in comparison.grid.items()
        for run in runs
    )


def build_difference_frame(comparison: Comparison) -> pd.DataFrame:
    """List every pair of methods that were tested on the same data."""
    pairs = combinations(comparison.methods, 2)
    rows = []
    for noise, pair, metric in product(comparison.noises, pairs, comparison.layout.metrics):
        if difference := comparison.compare_methods(*pair, noise, metric):
            rows.append([noise, metric, *pair, *astuple(difference)])
    columns = ["noise", "metric", "first", "second", "difference", "low", "high", "verdict", "paired_by_seed"]
    return pd.DataFrame(rows, columns=columns)
