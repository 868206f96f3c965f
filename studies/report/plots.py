"""Which figures a report has, and the numbers in each. A figure is drawn if the runs hold its data."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from noisyderm.statistics.matrices import EncodedMatrix, decode_matrix
from studies.report.comparison import Comparison
from studies.report.forms import figures
from studies.report.forms.figures import Heatmap, plot_heatmaps
from studies.report.forms.strings import CURVES, METRIC_TITLES
from studies.report.run import Run
from studies.runs.settings import AS_GIVEN

MAX_SHOWN = len(figures.COLOURS)  # more lines than colours cannot be read
_POOLED = "Percent of each row, pooled over seeds."


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


def _select_best_methods(comparison: Comparison) -> list[str]:
    """Rank by the validation score where a run has one: the test set is for the final score only."""

    def compute_mean_score(method: str) -> float:
        runs = [run for noise in comparison.noises for run in comparison.get_runs(method, noise)]
        metric = comparison.layout.metrics[0]
        return float(np.mean([run.get_score(metric, split="val" if run.result.val else "test") for run in runs]))

    best = sorted(comparison.methods, key=compute_mean_score, reverse=True)[:MAX_SHOWN]
    return [method for method in comparison.methods if method in best]


def _pool_rows(matrices: list[EncodedMatrix], run: Run) -> Heatmap:
    total = np.asarray(sum(map(decode_matrix, matrices)))
    row_sums = total.sum(1, keepdims=True)
    return Heatmap(total / np.where(row_sums > 0, row_sums, np.nan), run.result.data.classes, run.result.data.classes)


class Plotter:
    """Draws the best ``MAX_SHOWN`` methods under the first ``MAX_SHOWN`` noise settings."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.methods = _select_best_methods(comparison)
        self.noises = comparison.noises[:MAX_SHOWN]
        self.grid = {key: comparison.get_runs(*key) for key in product(self.methods, self.noises)}

    def plot_all(self, baseline: str) -> Iterator[Plot]:
        yield from self._plot_differences(baseline)
        yield from self._plot_curves()
        yield self._plot_class_scores()
        yield from self._plot_confusions()
        yield from self._plot_missing_labels()
        yield from self._plot_noise_matrices()
        yield from self._plot_attacks()

    def _plot_differences(self, baseline: str) -> Iterator[Plot]:
        compare = self.comparison.compare_methods
        methods = [method for method in self.methods if method != baseline]
        main, _, secondary, *_ = self.comparison.layout.metrics  # the balanced rule, or micro F1
        panels = {}
        for metric in (main, secondary):
            lines = {method: [compare(method, baseline, noise, metric) for noise in self.noises] for method in methods}
            panels[METRIC_TITLES[metric]] = lines
        if any(any(differences) for lines in panels.values() for differences in lines.values()):
            x_label = f"Test score minus that of {baseline[:20]}, points\n(95% interval)"
            figure = figures.plot_differences(panels, self.noises, x_label)
            yield Plot("differences", f"Differences from {baseline}", "As in the tables of differences.", figure)

    def _plot_curves(self) -> Iterator[Plot]:
        labels = "clean" if self.comparison.has_clean_validation else "the given ones, so noise lowers these curves"
        metric = self.comparison.layout.metrics[0]
        for name, curve in CURVES.items():
            column = curve["column"].format(metric=metric)
            panels: dict[str, dict[str, list]] = {}
            for (method, noise), runs in self.grid.items():
                if series := [run.history[column] for run in runs if column in run.history]:
                    panel, line = (method, noise) if name in ("curves_by_loss", "training_loss") else (noise, method)
                    panels.setdefault(panel, {})[line] = series
            if panels:
                is_rate = column in (f"val/{metric}", "train/memorised")
                y_label = curve["y_label"].format(metric_title=METRIC_TITLES[metric].lower())
                figure = figures.plot_curves(panels, y_label, percent=is_rate)
                yield Plot(name, curve["title"], curve["caption"].format(labels=labels), figure)

    def _plot_class_scores(self) -> Plot:
        key = self.comparison.layout.task.per_class
        title = f"{key.replace('_', ' ').capitalize()} of each class"
        classes = list(dict.fromkeys(name for run in self.comparison.runs for name in run.result.data.classes))

        def average_runs(runs: list[Run]) -> np.ndarray:
            rows = [[run.result.test["last"][key].get(name) for name in classes] for run in runs]
            return np.array(rows or [[None] * len(classes)], float).mean(0)

        heatmaps = {}
        for noise in self.noises:
            means = np.array([average_runs(self.grid[method, noise]) for method in self.methods])
            heatmaps[noise] = Heatmap(means, self.methods, classes)
        column_count = 5 if len(classes) <= figures.MAX_ANNOTATED_COLUMNS else 1
        figure = plot_heatmaps(heatmaps, "Class", "", f"{title} on the test set, %", column_count)
        return Plot(key, title, "Test set, last epoch, percent, mean over seeds.", figure)

    def _plot_confusions(self) -> Iterator[Plot]:
        heatmaps = {}
        for key, runs in self.grid.items():
            matrices = [scores["confusion"] for run in runs if "confusion" in (scores := run.result.test["last"])]
            heatmaps[", ".join(key)] = _pool_rows(matrices, runs[0]) if matrices else None
        if any(heatmaps.values()):
            column_count = len(self.noises) if len(self.noises) > 1 else 4
            title = "Answers on the test set, % of each true class"
            figure = plot_heatmaps(heatmaps, "Predicted", "True", title, column_count)
            yield Plot("confusion", "Confusion matrices", f"Test set, last epoch. {_POOLED}", figure)

    def _plot_missing_labels(self) -> Iterator[Plot]:
        heatmaps = {}
        for noise in self.noises:
            runs = next(filter(None, (self.comparison.get_runs(method, noise) for method in self.comparison.methods)))
            if runs[0].result.noise.missing_counts:
                missing = np.sum([run.result.noise.missing_counts for run in runs], axis=0)
                present = np.sum([run.result.data.counts["train"] for run in runs], axis=0)
                rates = missing / np.where(present > 0, present, np.nan)
                heatmaps[noise] = Heatmap(rates[None], [""], runs[0].result.data.classes)
        if heatmaps:
            figure = plot_heatmaps(heatmaps, "Class", "", "Missing training labels, % of each class", column_count=1)
            caption = "Percent of each class's true training labels, pooled over seeds."
            yield Plot("noise", "Missing labels", caption, figure)

    def _plot_noise_matrices(self) -> Iterator[Plot]:
        realised = {}
        estimated = {}
        for (method, noise), runs in self.grid.items():
            counts = [run.result.noise.realised_counts for run in runs]
            if any(counts) and noise not in realised and runs[0].result.noise.name != AS_GIVEN:
                realised[noise] = _pool_rows(counts, runs[0])
            if matrices := [matrix for run in runs if (matrix := run.result.loss_diagnostics.get("noise_matrix"))]:
                estimated[f"{method}, {noise}"] = _pool_rows(matrices, runs[0])
        if realised:
            title = "Training labels, % of each original class"
            figure = plot_heatmaps(realised, "Given label", "Original label", title)
            yield Plot("noise", "Realised noise", f"Training labels. {_POOLED}", figure)
        if estimated:
            title = "Estimated label noise, % of each true class"
            figure = plot_heatmaps(estimated, "Given label", "True class", title)
            yield Plot("estimated_noise", "Estimated noise", f"From the given labels alone. {_POOLED}", figure)

    def _plot_attacks(self) -> Iterator[Plot]:
        results = {}
        for (method, noise), runs in self.grid.items():
            results.update({f"{method}, {noise}, seed {run.result.seed}": run.attacks for run in runs if run.attacks})
        if results:
            caption = "For Gaussian noise, ε is the standard deviation."
            yield Plot("attack_curves", "Accuracy against ε", caption, figures.plot_attack_curves(results))
