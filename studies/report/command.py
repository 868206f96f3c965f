"""``report``: one HTML page from run directories, with its tables and figures as files beside it."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from noisyderm.errors import InputError
from noisyderm.io.outputs import replace_directory
from noisyderm.io.spreadsheets import write_csv
from studies.arguments import CommandParser
from studies.pages import encode_data_url, write_page
from studies.report import findings, summaries
from studies.report.comparison import Comparison, build_comparison
from studies.report.forms.figures import save_figure
from studies.report.plots import MAX_SHOWN, Plotter

_PLAIN_LOSSES = ("CrossEntropyLoss", "BCELoss")
_LOSS_MODIFIERS = ("model.loss.weight", "model.loss.label_smoothing", "model.mixup")


def _select_baseline(comparison: Comparison, requested: str | None) -> str:
    """Return the ``requested`` method; by default the plain loss with the fewest modifiers, or the first method."""
    if requested is None:
        modifier_counts = {
            method: sum(bool(runs[0].result.settings.get(key)) for key in _LOSS_MODIFIERS)
            for (method, _), runs in comparison.grid.items()
            if runs[0].result.loss in _PLAIN_LOSSES
        }
        return min(modifier_counts, key=modifier_counts.__getitem__, default=comparison.methods[0])
    if matches := [method for method in comparison.methods if method.casefold() == requested.casefold()]:
        return matches[0]
    raise InputError(f"--baseline is {requested!r}; expected one of: {'; '.join(comparison.methods)}")


def _write_report(comparison: Comparison, baseline: str, directory: Path) -> list[str]:
    """Write all files into ``directory``, and return the lines to print."""
    sections = []
    for metric in comparison.layout.metrics:
        scores = summaries.build_metric_table(comparison, metric)
        differences = summaries.build_difference_table(comparison, metric, baseline)
        sections.append((scores, differences, summaries.build_metric_table(comparison, metric, "val")))
    attacks = summaries.build_attack_table(comparison)
    warnings = findings.collect_warnings(comparison)
    for table in filter(None, [*chain(*sections), attacks]):
        table.write_files(directory)
    write_csv(summaries.build_run_frame(comparison), directory / "runs.csv")
    write_csv(summaries.build_difference_frame(comparison), directory / "differences.csv")
    plots = Plotter(comparison).plot_all(baseline)
    write_page(
        "report.html",
        directory / "index.html",
        comparison=comparison,
        provenance=findings.describe_provenance(comparison),
        sections=sections,
        attacks=attacks,
        verdicts={metric: findings.format_verdicts(comparison, metric) for metric in comparison.layout.metrics},
        warnings=warnings,
        plots=[(plot, encode_data_url(save_figure(plot.figure, directory / plot.name), "image/png")) for plot in plots],
        max_shown=MAX_SHOWN,
    )
    scores, differences, _ = sections[0]
    lines = [f"{scores.title} on the test set, in percent:", scores.format_text()]
    if differences:
        lines += [f"Differences from {baseline}, with 95% intervals:", differences.format_text()]
    return [*lines, *comparison.gaps, *warnings]


def main(arguments: Sequence[str]) -> None:
    parser = CommandParser("report", __doc__)
    parser.add_argument("directory", type=Path, help="a sweep's directory, or any directory with runs under it")
    parser.add_argument("--out", type=Path, help="by default DIRECTORY/report; an earlier report there is replaced")
    parser.add_argument("--baseline", help="the method to compare with; by default cross-entropy, or the first")
    options = parser.parse_args(arguments)
    comparison = build_comparison(options.directory)
    baseline = _select_baseline(comparison, options.baseline)
    output_directory = options.out or options.directory / "report"
    with replace_directory(output_directory, ".report.json") as staging:
        lines = _write_report(comparison, baseline, staging)
    print(*lines, f"Wrote {output_directory / 'index.html'}", sep="\n")
