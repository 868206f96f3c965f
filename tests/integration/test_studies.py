"""sweep, report and dashboard, on one finished study."""

import shutil

import numpy as np
import pandas as pd
import pytest
from study_support import MARKUP_NAME, find_results, write_study
from support import (
    FROZEN,
    get_cli_error,
    read_result,
    read_wandb_values,
    run_cli,
    run_fit,
    start_cli,
    wait_for_exit,
    wait_until,
)

from studies.report.comparison import build_comparison
from studies.report.dashboard import build_workspace


@pytest.fixture(scope="module")
def study(isic, tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    attack = {
        "cells": [{"model.loss": "CE", "data.noise": "clean", "seed_everything": 0}],
        "subset": 20,
        "epsilons": [8],
    }
    wait_for_exit(
        start_cli(
            "sweep",
            write_study(directory, isic, attack=attack),
            "--out",
            directory / "out",
            "--jobs=2",
            WANDB_MODE=None,
        )
    )
    run_cli("report", directory / "out")
    return directory


def test_axis_replaces_whole_config_node(study):
    settings = [read_result(path.parent)["settings"] for path in find_results(study / "out")]
    assert len(settings) == 8 and {run_settings.get("model.loss.tau") for run_settings in settings} == {None, 0.6}
    assert len(list((study / "out").rglob("attacks.json"))) == 1


def test_killed_sweep_resumes_to_identical_tables(study, tmp_path):
    command = ["sweep", study / "study.yaml", "--out", tmp_path, "--jobs=2"]
    process = start_cli(*command)
    wait_until(
        lambda: (
            len(find_results(tmp_path)) >= 3 and len(list(tmp_path.rglob("last.ckpt"))) > len(find_results(tmp_path))
        ),
        process,
    )
    process.kill()
    process.communicate(timeout=30)
    finished_times = {path: path.stat().st_mtime_ns for path in find_results(tmp_path)}
    run_cli("report", tmp_path)
    assert len(finished_times) < 8 and "Missing: " in (tmp_path / "report/index.html").read_text()
    wait_for_exit(start_cli(*command))
    assert all(path.stat().st_mtime_ns == time for path, time in finished_times.items())
    run_cli("report", tmp_path)
    for name in ("accuracy.csv", "auroc_micro.csv", "attacks.csv"):
        assert (tmp_path / "report" / name).read_text() == (study / "out/report" / name).read_text()


def test_changed_config_or_data_invalidates_finished_trials(study, isic, tmp_path, capsys):
    def check_study(*options):
        run_cli("sweep", study / "study.yaml", "--out", study / "out", "--check", *options)
        return capsys.readouterr().out

    moved = shutil.copytree(isic, tmp_path / "moved")
    assert "8 done" in check_study(f"--data.root={moved}")
    assert "0 done" in check_study("--model.dropout=0.2")
    with next(moved.rglob("*.jpg")).open("ab") as image:
        image.write(b"changed")
    assert "0 done" in check_study(f"--data.root={moved}")


def test_table_holds_mean_and_standard_deviation(study):
    runs = [read_result(path.parent) for path in find_results(study / "out")]
    values = [
        100 * run["test"]["last"]["accuracy"]
        for run in runs
        if (run["loss"], run["noise"]["name"]) == ("CrossEntropyLoss", "clean")
    ]
    table = pd.read_csv(study / "out/report/accuracy.csv", index_col=0)
    assert table["clean"]["CE"].startswith(f"{np.mean(values):.1f} ± {np.std(values, ddof=1):.1f} (")
    assert table["clean"]["Majority class"] == f"{100 * 28 / 71:.1f}" and "'" + MARKUP_NAME in table.index
    assert r"\& \$x\_1\$" in (study / "out/report/accuracy.tex").read_text()
    assert "<script>" not in (study / "out/report/accuracy.md").read_text()


def test_report_is_self_contained_in_browser(study, page, tmp_path):
    page.goto(shutil.copy(study / "out/report/index.html", tmp_path / "alone.html").as_uri())
    assert page.locator("table[id]").count() == 16
    assert page.locator("#accuracy tbody th").all_inner_texts() == ["CE", MARKUP_NAME, "Majority class"]
    widths = page.locator("figure img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) == 9 and min(widths) > 500
    assert "never predicts" in page.inner_text("body")
    for link in page.locator("a").evaluate_all("links => links.map(link => link.getAttribute('href'))"):
        assert (study / "out/report" / link).stat().st_size


def test_report_fits_phone_screen_and_printed_page(study, page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((study / "out/report/index.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.locator("#attacks").evaluate("table => table.parentElement.scrollLeft = 300")
    assert 0 <= page.locator("#attacks tbody th").bounding_box()["x"] < 30
    # Figures have 170 pixels an inch, and their smallest text is 6.5 points.
    scales = page.locator("figure img").evaluate_all("images => images.map(image => image.width / image.naturalWidth)")
    assert min(scales) * 170 * 6.5 / 72 > 9
    page.set_viewport_size({"width": 700, "height": 900})
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") <= 700
    assert "Worst case" in page.locator("table.print-only:visible th").all_inner_texts()


def test_report_shows_validation_scores_and_differences(study):
    runs = pd.read_csv(study / "out/report/runs.csv").query("noise == 'clean'").groupby("method", sort=False)
    validation = pd.read_csv(study / "out/report/val_accuracy.csv")["clean"][0]
    assert validation.startswith(f"{100 * runs['val_accuracy_last'].mean()['CE']:.1f} ±")
    row = pd.read_csv(study / "out/report/differences.csv").query("noise == 'clean' and metric == 'balanced_rule'")
    assert row["difference"].item() == pytest.approx(-np.diff(runs["balanced_rule_last"].mean())[0])
    assert row["low"].item() < row["difference"].item() < row["high"].item()
    caption = (study / "out/report/accuracy.md").read_text()
    assert "71 test images of ISIC 2018" in caption and "over 2 seeds" in caption


def test_report_replaces_only_files_that_it_wrote(study, frozen_run, tmp_path):
    out = shutil.copytree(study / "out/report", tmp_path / "report")
    (out / "notes.txt").write_text("mine")
    (out / "accuracy.tex").write_text("edited for the paper")
    before = {path: path.read_bytes() for path in out.iterdir()}
    assert "accuracy.tex" in get_cli_error("report", frozen_run, "--out", out)
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    (out / "accuracy.tex").rename(out / "paper.tex")
    run_cli("report", frozen_run, "--out", out)
    assert not list(out.glob("attack*")) and (out / "notes.txt").exists() and (out / "paper.tex").exists()
    assert "[" in pd.read_csv(out / "balanced_rule.csv").iloc[0, 1]
    (tmp_path / "index.html").write_text("an audit's page")
    assert "index.html" in get_cli_error("report", frozen_run, "--out", tmp_path)


def test_runs_with_different_settings_are_not_averaged(isic, tmp_path):
    for name, options in {"a": [], "again": [], "b": ["--seed_everything=1"], "c": ["--model.dropout=0.3"]}.items():
        run_fit(isic, tmp_path / name, *FROZEN, *options)
    run_cli("report", tmp_path)
    assert pd.read_csv(tmp_path / "report/runs.csv").groupby("method")["seed"].agg(list).to_dict() == {
        "CrossEntropyLoss, dropout 0.1": [0, 1],
        "CrossEntropyLoss, dropout 0.3": [0],
    }
    cells = pd.read_csv(tmp_path / "report/accuracy.csv")["clean"]
    assert "±" in cells[0] and "[" in cells[1] and "repeats a seed" in (tmp_path / "report/index.html").read_text()


def test_dashboard_keys_exist_in_offline_runs(study):
    comparison = build_comparison(study / "out")
    workspace = build_workspace(comparison, "team", "project")
    assert [section.name for section in workspace.sections] == ["clean", "sym 0.3"]
    for section in workspace.sections:
        expected_keys = {
            key for panel in section.panels for key in [*getattr(panel, "y", []), *getattr(panel, "metrics", [])]
        }
        expected_keys |= {"epoch", section.panels[-1].query["summaryTable"]["tableKey"]}
        assert len(expected_keys) >= 9
        for method in comparison.methods:
            for run in comparison.get_runs(method, section.name):
                config, history, summary = read_wandb_values(run.directory.path)
                assert expected_keys <= set(summary).union(*history) and config["loss"] == method
                assert all(key.name in config for key in workspace.runset_settings.groupby)
                assert run.directory.path.name in workspace.runset_settings.filters
    run_cli("dashboard", study / "out", "--dry-run")
    assert "noise_sym_0_3/val_accuracy" in (study / "out/workspace.json").read_text()
    assert "wandb login" in get_cli_error("dashboard", study / "out")
