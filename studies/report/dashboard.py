"""``dashboard``: a study's W&B workspace, with its runs grouped by loss and a section for each noise setting."""

import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from noisyderm.errors import InputError, raise_if_any
from noisyderm.io.outputs import check_replaceable
from noisyderm.io.records import write_json
from studies.arguments import CommandParser
from studies.report.comparison import Comparison, build_comparison
from studies.report.run import Run
from studies.runs import wandb_log


def _build_section(comparison: Comparison, noise: str) -> workspaces.Section:
    runs = [run for method in comparison.methods for run in comparison.get_runs(method, noise)]
    format_key = partial(wandb_log.format_noise_key, wandb_log.get_grouping_keys(runs[0].config)["noise"])
    charts: list = [
        panels.LinePlot(title=key, x="epoch", y=[format_key(key)], groupby_aggfunc="mean", groupby_rangefunc="minmax")
        for key in wandb_log.CURVES
        if any(key in run.history for run in runs)
    ]
    for metric in comparison.layout.task.headline:
        keys: list = [format_key(f"test/last/{metric}")]
        bars = panels.BarPlot(title=f"test {metric}", metrics=keys, groupby_aggfunc="mean", groupby_rangefunc="stddev")
        charts.append(bars)
    if "confusion" in runs[0].result.test["last"]:
        query = {"summaryTable": {"tableKey": format_key(wandb_log.CONFUSION)}}
        fields = {column: column for column in wandb_log.CONFUSION_COLUMNS}
        preset = "wandb/confusion_matrix/v1"
        strings = {"title": "test confusion"}
        charts.append(panels.CustomChart(query=query, chart_name=preset, chart_fields=fields, chart_strings=strings))
    return workspaces.Section(name=noise, panels=charts, is_open=True)


def build_workspace(comparison: Comparison, entity: str, project: str) -> workspaces.Workspace:
    labels = [key for key in comparison.runs[0].config["wandb"]["labels"] if key not in ("loss", "noise")]
    # "recipe" is a digest of all settings but the seed, so that a band never spans different experiments.
    groups: list = [workspaces.Config(key) for key in ("loss", *labels, "recipe")]
    run_filter = workspaces.Metric("ID").isin([wandb_log.get_run_id(run.directory) for run in comparison.runs])
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=f"noisyderm: {comparison.title}",
        sections=[_build_section(comparison, noise) for noise in comparison.noises],
        settings=workspaces.WorkspaceSettings(x_axis="epoch", max_runs=len(comparison.runs)),
        runset_settings=workspaces.RunsetSettings(groupby=groups, filters=workspaces.And(run_filter)),
    )


def _find_newest_log(run: Run) -> Path | None:
    """Return the newest .wandb file, which holds the whole run after a resume."""
    paths = run.directory.path.glob("wandb/*run-*/*.wandb")
    return max(paths, key=lambda path: path.parent.name.partition("run-")[2], default=None)


def _is_synced(path: Path) -> bool:
    return path.with_suffix(".wandb.synced").exists()


def _prepare_log(run: Run) -> Path | None:
    """Return the file to upload. Those of format 1 name the host, git remote and paths, so the run is logged again."""
    path = _find_newest_log(run)
    if path and not _is_synced(path) and not run.directory.wandb_id.exists() and run.result.format_version == 1:
        history: list = run.history.reset_index().to_dict("records")
        wandb_log.log_result(wandb_log.RunLogger(run.directory, run.config, history, offline=True), run.result)
        wandb.finish()
        return _find_newest_log(run) if run.directory.wandb_id.exists() else None  # None if W&B is disabled
    return path


def _upload_runs(comparison: Comparison, entity: str, project: str) -> None:
    """Sync all runs, including those that started online: they may have lost their connection."""
    paths = [path for path in map(_prepare_log, comparison.runs) if path and not _is_synced(path)]
    if paths:
        options = ["--entity", entity, "--project", project, "--include-online"]
        subprocess.run([sys.executable, "-P", "-m", "wandb", "sync", *options, *paths], check=False)
    # wandb sync exits with 0 even when it is refused; only its marker files show success.
    failed = [str(path.parent) for path in paths if not _is_synced(path)]
    raise_if_any(failed, "W&B did not accept these runs; repeat the command to retry")


def main(arguments: Sequence[str]) -> None:
    parser = CommandParser("dashboard", __doc__)
    parser.add_argument("directory", type=Path, help="a sweep's directory, or any directory with runs under it")
    parser.add_argument("--entity", help="by default the runs', or your default entity")
    parser.add_argument("--project", help="by default the runs'")
    parser.add_argument("--upload", action="store_true", help="first upload the runs that were logged offline")
    parser.add_argument("--dry-run", action="store_true", help="write DIRECTORY/workspace.json, and send nothing")
    options = parser.parse_args(arguments)
    comparison = build_comparison(options.directory)
    stored = comparison.runs[0].config["wandb"]
    entity = options.entity or stored["entity"] or os.environ.get("WANDB_ENTITY")
    project = options.project or wandb_log.get_project_name(stored["project"])
    if options.dry_run:
        path = options.directory / "workspace.json"
        check_replaceable(path, {"section"})
        view = build_workspace(comparison, entity or "", project)._to_model()
        write_json(view.spec.model_dump(mode="json", by_alias=True, exclude_none=True), path)
        print(f"Wrote {path}")
        return
    if not wandb_log.is_logged_in():
        raise InputError("Log in first with `wandb login`; --dry-run and `noisyderm report` need no account")
    try:
        entity = entity or wandb.Api().default_entity or ""
        if options.upload:
            _upload_runs(comparison, entity, project)
        print(build_workspace(comparison, entity, project).save().url)
    except wandb.errors.Error as error:
        raise InputError(f"W&B: {error}") from error
