"""The fixtures are what releases wrote. They are never regenerated: a new format needs a migration."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from support import CLASSES, TESTS, get_last_checkpoint, read_history, read_result, run_cli

from datamodules import DemoDataModule
from datamodules.sources.demo import draw_lesion
from lightning_modules import NoisyClassifier
from lightning_modules.checkpoints import get_checkpoint_history, get_metadata, read_checkpoint
from noisyderm.io.array_cache import compute_digest
from studies.prediction import Predictor
from studies.report.comparison import build_comparison
from studies.runs.experiment import Experiment
from studies.runs.run_directory import RunDirectory
from studies.runs.settings import get_experiment_settings, read_config
from studies.runs.stored.checkpointing import BestCheckpoint

FIXTURES = TESTS / "fixtures"


def test_finished_run_opens(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    stored = pd.read_csv(run / "test_predictions.csv", index_col="image")
    image_name = stored.index[0]
    label = pd.read_csv(run / "labels.csv", index_col="image")["original_label"][image_name]
    image = Image.fromarray(draw_lesion(label, *map(int, image_name.split("_")[1:])))
    assert Predictor(get_last_checkpoint(run)).classify(image) == pytest.approx(
        stored.loc[image_name].to_dict(), abs=1e-3
    )
    assert NoisyClassifier.load_from_checkpoint(run / "checkpoints/best.ckpt").classes == CLASSES
    run_cli("report", tmp_path)
    reported = pd.read_csv(tmp_path / "report/runs.csv")["accuracy_last"][0]
    assert reported == pytest.approx(read_result(run)["test"]["last"]["accuracy"])
    assert "was begun with 0.1.0" in (tmp_path / "report/index.html").read_text()
    run_cli("dashboard", tmp_path, "--dry-run")


def test_read_checkpoint_migrates_config_and_best_score():
    run = RunDirectory(FIXTURES / "format-1-unfinished")
    checkpoint = read_checkpoint(get_last_checkpoint(run.path))
    metadata = get_metadata(checkpoint)
    assert (metadata.first_format, metadata.table_rules) == (1, 1)
    assert metadata.config["model"] == read_config(run.config)["model"]
    assert metadata.config["model"]["class_path"] == "lightning_modules.NoisyClassifier"
    state = checkpoint["callbacks"][BestCheckpoint(run, "val/accuracy", "max").state_key]
    assert state["best_model_score"] == max(row["val/accuracy"] for row in get_checkpoint_history(checkpoint))


def test_trial_digest_is_unchanged():
    config = Experiment(["--config", str(FIXTURES / "format-1/config.yaml")]).dump_config()
    keys = [key for key in get_experiment_settings(config) if not key.startswith("model.optimizer.")]  # torch's vary
    stored = read_result(FIXTURES / "format-1")["settings"]
    assert compute_digest({key: get_experiment_settings(config)[key] for key in keys}) == compute_digest(
        {key: value for key, value in stored.items() if not key.startswith("model.optimizer.")}
    )


def test_unfinished_run_resumes_to_stored_predictions(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1-unfinished", tmp_path / "run")
    # The demo's PNG bytes depend on the encoder's version, so the digest of the data is recomputed as in format 1.
    files = {file.name[:-4]: file for file in DemoDataModule(150).rows["file"]}
    rows = [
        [hashlib.sha256(files[image].read()).hexdigest()[:32], CLASSES.index(label), split]
        for image, label, split in pd.read_csv(run / "labels.csv")[["image", "original_label", "split"]].to_numpy()
    ]
    checkpoint = torch.load(get_last_checkpoint(run))
    checkpoint["data_identity"] = hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:32]
    torch.save(checkpoint, get_last_checkpoint(run))
    assert "class_path" not in yaml.safe_load((run / "config.yaml").read_text())["model"]

    run_cli("fit", "--ckpt_path", get_last_checkpoint(run))
    expected = pd.read_csv(FIXTURES / "format-1-finished-predictions.csv", index_col="image")
    np.testing.assert_allclose(pd.read_csv(run / "test_predictions.csv", index_col="image"), expected, atol=5e-3)
    assert read_history(run)["epoch"].tolist() == [0, 1, 2, 3]
    assert read_result(run)["test"]["best"]["epoch"] == read_history(run)["val/accuracy"].idxmax()
    run_cli("test", "--ckpt_path", run / "checkpoints/best.ckpt")


def test_report_separates_runs_trained_differently_by_older_release(tmp_path):
    for seed, first_format in enumerate((1, 2)):
        run = shutil.copytree(FIXTURES / "format-1", tmp_path / str(seed))
        (run / "result.json").write_text(json.dumps(read_result(run) | {"seed": seed, "first_format": first_format}))
    assert build_comparison(tmp_path).methods == ["NoiseAdaptiveLoss, release 0.1.0", "NoiseAdaptiveLoss"]
