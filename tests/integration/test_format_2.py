"""Files of format version 2, as release 0.5.0 wrote them. Never regenerate the fixtures: migrate from them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from support import TESTS, get_last_checkpoint, read_history, read_result, run_cli

from studies.prediction import Predictor

FIXTURE = TESTS / "fixtures/format-2"
MOVED_DATA = ["--data.root=images", "--data.table=labels.csv"]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    directory = shutil.copytree(FIXTURE, tmp_path / "workspace")
    monkeypatch.chdir(directory)
    return directory


def assert_same_table(actual_path, expected_path, tolerance=0.0):
    pd.testing.assert_frame_equal(pd.read_csv(actual_path), pd.read_csv(expected_path), atol=tolerance, rtol=0)


@pytest.mark.parametrize("checkpoint", ["last", "best"])
def test_frozen_run_reproduces_its_scores(workspace, checkpoint):
    run_cli("test", f"--ckpt_path=frozen-run/checkpoints/{checkpoint}.ckpt", *MOVED_DATA, "--out=scores.json")
    actual = json.loads((workspace / "scores.json").read_text())
    expected = read_result(workspace / "frozen-run")["test"][checkpoint]
    assert actual["confusion"] == expected["confusion"]
    assert actual["loss"] == pytest.approx(expected["loss"], abs=1e-3)


def test_finished_run_is_not_trained_again(workspace, capsys):
    run_cli("fit", "--ckpt_path", get_last_checkpoint(workspace / "frozen-run"), *MOVED_DATA)
    accuracy = read_result(FIXTURE / "frozen-run")["test"]["last"]["accuracy"]
    assert f"{accuracy:.4f}" in capsys.readouterr().out
    assert (
        get_last_checkpoint(workspace / "frozen-run").read_bytes()
        == get_last_checkpoint(FIXTURE / "frozen-run").read_bytes()
    )


def test_unfinished_held_out_run_resumes_to_the_stored_predictions(workspace):
    run = workspace / "unfinished-run"
    run_cli("fit", "--ckpt_path", get_last_checkpoint(run), *MOVED_DATA)
    assert_same_table(run / "test_predictions.csv", FIXTURE / "expected/resumed-predictions.csv", tolerance=2e-3)
    assert read_history(run)["epoch"].tolist() == [0, 1, 2, 3]


def test_sweep_skips_its_finished_trials_and_is_reported(workspace):
    run_cli("sweep", "study.yaml", "--out=sweep")
    results = sorted(workspace.glob("sweep/cells/*/*/result.json"))
    stored_results = sorted(FIXTURE.glob("sweep/cells/*/*/result.json"))
    assert [path.read_bytes() for path in results] == [path.read_bytes() for path in stored_results]
    run_cli("report", "sweep", "--out=report")
    expected = [read_result(path.parent)["test"]["last"]["accuracy"] for path in stored_results]
    np.testing.assert_allclose(sorted(pd.read_csv("report/runs.csv")["accuracy_last"]), sorted(expected))
    assert (workspace / "report/attacks.md").exists()


def test_sweep_checkpoint_loads_its_shared_backbone(workspace):
    (run,) = workspace.glob("sweep/cells/GCE*/2*")
    (workspace / "weights.safetensors").unlink()
    expected = pd.read_csv(run / "test_predictions.csv", index_col="image").iloc[0]
    assert Predictor(get_last_checkpoint(run)).classify(f"images/{expected.name}.png") == pytest.approx(
        expected.to_dict(), abs=2e-3
    )


def test_choices_merge_into_the_stored_table(workspace):
    run_cli("review", "audit", "--choices=choices.json", "--table=labels.csv", "--out=corrected.csv")
    assert_same_table("corrected.csv", FIXTURE / "expected/corrected.csv")


def test_decision_reproduces_the_stored_referrals(workspace):
    checkpoint = get_last_checkpoint(workspace / "frozen-run")
    run_cli("predict", "--ckpt_path", checkpoint, "--images=images", "--decision=frozen-run/decision.json")
    assert_same_table("predictions.csv", FIXTURE / "expected/decision-predictions.csv", tolerance=2e-3)


def test_calibrate_replaces_the_stored_decision(workspace):
    run_cli("calibrate", "frozen-run", "--positive=MEL", "--sensitivity=0.7", "--confidence=0.8")
    actual = json.loads((workspace / "frozen-run/decision.json").read_text())
    expected = json.loads((FIXTURE / "frozen-run/decision.json").read_text())
    assert actual["threshold"] == pytest.approx(expected["threshold"], abs=1e-4)
