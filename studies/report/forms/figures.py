"""Figures in one style, from plain numbers."""

import math
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, cycle
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from noisyderm.io.outputs import FIGURE_SIGNATURE
from noisyderm.io.storage import write_atomically
from noisyderm.statistics.differences import Difference
from studies.attack.record import AttackResult
from studies.report.forms.strings import ATTACK_NAMES

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MAX_ANNOTATED_COLUMNS = 25  # wider heatmaps have no space for numbers
_COLOUR_MAP = matplotlib.colormaps["Blues"].with_extremes(bad="#c8c8c8")
matplotlib.style.use(Path(__file__).with_suffix(".mplstyle"))


class Heatmap(NamedTuple):
    rates: np.ndarray  # NaN where there are no images
    rows: Sequence[str]
    columns: Sequence[str]


def save_figure(figure: Figure, stem: Path) -> bytes:
    """Write a PNG and a PDF, and return the PNG."""
    with write_atomically(stem.with_suffix(".png")) as partial:
        figure.savefig(partial, format="png", dpi=170, metadata={"Software": FIGURE_SIGNATURE})
    figure.set_layout_engine("none")  # the layout is computed once
    with write_atomically(stem.with_suffix(".pdf")) as partial:
        figure.savefig(partial, format="pdf", metadata={"Creator": FIGURE_SIGNATURE})
    return stem.with_suffix(".png").read_bytes()


def _create_panels(
    titles: Collection[str], width: float, height: float, column_count: int = 5, sharey: bool = False
) -> tuple[Figure, list[Any]]:
    row_count = math.ceil(len(titles) / column_count)
    column_count = min(column_count, len(titles))
    figure = Figure((max(4.5, 0.6 + width * column_count), 0.7 + height * row_count), layout="constrained")
    axes = list(figure.subplots(row_count, column_count, squeeze=False, sharey=sharey).flat)
    for unused in axes[len(titles) :]:
        unused.remove()
    for panel, title in zip(axes, titles, strict=False):
        panel.set_title(textwrap.fill(title, int(15 * width)))
    return figure, axes[: len(titles)]


def _assign_colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(COLOURS)))


def _add_labels_and_legend(figure: Figure, colours: dict[str, str], x_label: str, y_label: str) -> Figure:
    panel: Any
    for panel in figure.axes:
        panel.grid(color="#e6e6e6", linewidth=0.6)
        panel.set_xlabel(x_label)
        if panel.get_subplotspec().is_first_col():
            panel.set_ylabel(y_label)
    handles = [Line2D([], [], color=colour) for colour in colours.values()]
    column_count = max(1, int(figure.get_figwidth() * 13 / (8 + max(map(len, colours)))))
    figure.legend(handles, list(colours), loc="outside upper center", ncols=column_count)
    return figure


def _shorten_names(names: Sequence[str]) -> list[str]:
    return [name if len(name) <= 50 else f"{name[:24]}…{name[-25:]}" for name in names]


def plot_curves(panels: dict[str, dict[str, list[pd.Series]]], y_label: str, percent: bool = True) -> Figure:
    """Draw a panel for each key and a line for each inner key: the mean over its runs, in a min-max band."""
    column_count = {6: 3}.get(len(panels), 4 if len(panels) > 6 else 5)
    figure, axes = _create_panels(panels, 2.2, 2.0, column_count, sharey=percent)
    colours = _assign_colours(chain(*panels.values()))
    for panel, lines in zip(axes, panels.values(), strict=True):
        for name, series in lines.items():
            runs = pd.concat(series, axis=1).dropna(how="all")  # drops the epochs without validation
            epochs = runs.index + 1
            marker = "." if len(runs) == 1 else None
            panel.plot(epochs, runs.mean(axis=1), color=colours[name], linewidth=1.2, marker=marker)
            panel.fill_between(epochs, runs.min(axis=1), runs.max(axis=1), color=colours[name], alpha=0.18, linewidth=0)
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        if percent:
            panel.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            panel.yaxis.set_major_formatter(lambda rate, _: f"{100 * rate:.4g}%")
    return _add_labels_and_legend(figure, colours, "Epoch", y_label)


def plot_differences(panels: dict[str, dict[str, list[Difference | None]]], rows: list[str], x_label: str) -> Figure:
    """Draw a panel for each key and a colour for each inner key, with an interval in points for each of ``rows``."""
    colours = _assign_colours(chain(*panels.values()))
    figure, axes = _create_panels(panels, 3.4, 0.5 + len(rows) * (0.14 + 0.1 * len(colours)), sharey=True)
    for panel, lines in zip(axes, panels.values(), strict=True):
        panel.axvline(0, color="#555555", linewidth=0.8)
        for index, (name, differences) in enumerate(lines.items()):
            for row, difference in enumerate(differences):
                if difference:
                    y = row + 0.6 * ((index + 0.5) / len(lines) - 0.5)
                    mean, *bounds = (100 * value for value in difference.mean_and_bounds)
                    panel.plot(bounds, [y, y], color=colours[name], linewidth=1.4)
                    panel.plot(mean, y, "o", color=colours[name], markersize=4)
    axes[0].set_yticks(range(len(rows)), _shorten_names(rows))
    axes[0].set_ylim(len(rows) - 0.5, -0.5)
    return _add_labels_and_legend(figure, colours, x_label, "Label noise")


def plot_attack_curves(results: dict[str, AttackResult]) -> Figure:
    figure, axes = _create_panels(results, 2.4, 2.1, column_count=4, sharey=True)
    attacks = {name: title for name, title in ATTACK_NAMES.items() if name != "clean"}
    colours = _assign_colours(attacks.values())
    for panel, result in zip(axes, results.values(), strict=True):
        for attack, colour in zip(attacks, COLOURS, strict=False):
            points = [(0, result.accuracy["clean"]), *result.curves[attack]]
            # The line is dotted because nothing between two points was measured.
            panel.plot(*zip(*points, strict=True), ".:", color=colour, linewidth=0.9, markersize=5, clip_on=False)
        panel.set_ylim(0, 1)
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    return _add_labels_and_legend(figure, colours, "ε × 255", "Accuracy")


def _draw_rate_labels(panel: Any, rates: np.ndarray) -> None:
    for (row, column), rate in np.ndenumerate(rates):
        colour = "white" if rate > 0.55 else "#808080" if rate < 0.005 else "black"
        text = "–" if np.isnan(rate) else f"{100 * rate:.0f}"
        panel.text(column, row, text, ha="center", va="center", size=6.5, color=colour, in_layout=False)


def plot_heatmaps(
    heatmaps: Mapping[str, Heatmap | None], x_label: str, y_label: str, title: str, column_count: int = 5
) -> Figure:
    """Draw rates in percent; ``None`` leaves a panel empty. If all panels have the same ticks, they share them."""
    present = list(filter(None, heatmaps.values()))
    height, width = map(int, np.max([heatmap.rates.shape for heatmap in present], axis=0))
    tick_sets = {(tuple(heatmap.rows), tuple(heatmap.columns)) for heatmap in present}
    shares_ticks = len(tick_sets) == 1 and len(present) == len(heatmaps)
    figure, axes = _create_panels(heatmaps, min(8, max(1.9, 0.27 * width)), min(8, 0.5 + 0.2 * height), column_count)
    # Add space for long names, at about 16 characters an inch.
    left = max(len(name) for heatmap in present for name in _shorten_names(heatmap.rows)) / 16
    bottom = max(len(name) for heatmap in present for name in _shorten_names(heatmap.columns)) / 16
    labelled_rows, labelled_columns = (1, 1) if shares_ticks else axes[0].get_gridspec().get_geometry()
    margins = np.array([left * labelled_columns, bottom * labelled_rows + 0.25])
    figure.set_size_inches(figure.get_size_inches() + margins)
    for index, (panel, heatmap) in enumerate(zip(axes, heatmaps.values(), strict=True)):
        if heatmap is None:
            panel.set_axis_off()
            continue
        image = panel.imshow(heatmap.rates, cmap=_COLOUR_MAP, vmin=0, vmax=1, aspect="auto", interpolation="none")
        if width <= MAX_ANNOTATED_COLUMNS:
            _draw_rate_labels(panel, heatmap.rates)
        panel.set(xticks=[], yticks=[])
        if not shares_ticks or index + column_count >= len(axes):
            panel.set_xticks(range(len(heatmap.columns)), _shorten_names(heatmap.columns), rotation=90, size=7)
            panel.set_xlabel(x_label)
        if not shares_ticks or index % column_count == 0:
            panel.set_yticks(range(len(heatmap.rows)), _shorten_names(heatmap.rows), size=7)
            panel.set_ylabel(y_label)
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    if width > MAX_ANNOTATED_COLUMNS:
        figure.colorbar(image, ax=axes, format=PercentFormatter(1), fraction=0.02, pad=0.01)
    if any(np.isnan(heatmap.rates).any() for heatmap in present):
        title += "; grey: no images"
    figure.suptitle(textwrap.fill(title, int(14 * figure.get_figwidth())), size=9)
    return figure
