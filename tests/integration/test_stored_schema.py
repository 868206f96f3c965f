"""A run keeps the reading of its table, also if this release would read it differently."""

import json
import shutil

import pandas as pd
import pytest
import torch
from support import (
    PREFIX,
    TESTS,
    build_label_table,
    build_table_options,
    find_only_run,
    get_cli_error,
    get_last_checkpoint,
    read_result,
    run_cli,
)

OPTIONS = ["--data.join_copies=false", "--trainer.max_epochs=1"]


def fit_table(isic, directory, table, *options):
    table.to_csv(directory / "labels.csv", index=False)
    data_options = build_table_options(isic / f"{PREFIX}Training_Input", directory / "labels.csv")
    run_cli("fit", *data_options, *OPTIONS, f"--trainer.default_root_dir={directory / 'runs'}", *options)
    return find_only_run(directory / "runs")


def assert_reproduces_scores(run, output_path):
    run_cli("test", "--ckpt_path", get_last_checkpoint(run), "--out", output_path)
    assert json.loads(output_path.read_text())["confusion"] == read_result(run)["test"]["last"]["confusion"]


def test_stored_schema_is_reused_after_columns_are_added(isic, tmp_path):
    table = build_label_table(isic).assign(note="seen")
    run = fit_table(isic, tmp_path, table)
    schema = json.loads((run / "schema.json").read_text())
    assert (schema["labels"], schema["groups"], schema["ignored"]) == (["label"], ["patient"], ["note"])
    table.assign(diagnosis=table["label"][::-1].to_numpy()).to_csv(tmp_path / "labels.csv", index=False)
    assert_reproduces_scores(run, tmp_path / "scores.json")
    table.rename(columns={"label": "diagnosis"}).to_csv(tmp_path / "labels.csv", index=False)
    assert "label" in get_cli_error("test", "--ckpt_path", get_last_checkpoint(run))


def test_run_of_older_rules_keeps_its_split_and_warns_of_leakage(isic, tmp_path):
    table = build_label_table(isic).rename(columns={"patient": "Case No."})
    table["Case No."] = "C" + table["Case No."]
    run = fit_table(isic, tmp_path, table, "--data.group_column=")
    checkpoint = torch.load(get_last_checkpoint(run))  # as release 0.5.0 wrote it, which ignored that column
    checkpoint["config"]["data"]["init_args"]["group_column"] = None
    del checkpoint["table_schema"]
    torch.save(checkpoint | {"table_rules": 2}, get_last_checkpoint(run))
    with pytest.warns(match="check for leakage"):
        assert_reproduces_scores(run, tmp_path / "scores.json")


def test_format_2_run_resumes_on_recorded_rows_if_its_table_now_stops(tmp_path, monkeypatch):
    workspace = shutil.copytree(TESTS / "fixtures/format-2", tmp_path / "workspace")
    monkeypatch.chdir(workspace)
    table = pd.read_csv("labels.csv")
    table.assign(diagnosis=table["label"][::-1].to_numpy()).to_csv("labels.csv", index=False)
    with pytest.warns(match="check for leakage"):
        run_cli(
            "fit", "--ckpt_path=last", "--trainer.default_root_dir=.", "--data.root=images", "--data.table=labels.csv"
        )
    expected = pd.read_csv("expected/resumed-predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("unfinished-run/test_predictions.csv"), expected, atol=2e-3)
