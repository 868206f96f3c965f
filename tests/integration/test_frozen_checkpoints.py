"""A frozen backbone is stored once, and every checkpoint still finds it."""

import shutil

import pytest
import timm
import yaml
from safetensors.torch import save_file
from support import (
    FROZEN,
    PREFIX,
    TINY,
    get_cli_error,
    get_last_checkpoint,
    read_weights,
    run_cli,
    run_fit,
    start_cli,
    wait_for_exit,
)

from studies.prediction import Predictor

STEM_WEIGHT = "network.backbone.conv1.0.weight"


@pytest.fixture
def weights(tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def classify(isic):
    return lambda checkpoint: Predictor(checkpoint).classify(min(isic.glob(f"{PREFIX}Test_Input/*")))


@pytest.mark.parametrize("method", ["NoisyClassifier", "CoTeaching"])
def test_best_checkpoint_takes_backbone_from_last_or_pretrained_weights(isic, tmp_path, weights, classify, method):
    run = run_fit(
        isic, tmp_path / "runs", *FROZEN, f"--model=lightning_modules.{method}", f"--model.pretrained={weights}"
    )
    assert STEM_WEIGHT in read_weights(run) and STEM_WEIGHT not in read_weights(run, "best")
    best = run / "checkpoints/best.ckpt"
    isolated_best, isolated_last = (
        shutil.copy(path, tmp_path / f"a-{path.name}") for path in (best, get_last_checkpoint(run))
    )
    expected = classify(isolated_best), classify(get_last_checkpoint(run))
    weights.unlink()
    run_cli("export", "--ckpt_path", best, "--out", tmp_path / "whole.ckpt")
    assert (classify(best), classify(isolated_last)) == expected
    assert "export --out model.ckpt" in get_cli_error("test", "--ckpt_path", isolated_best)
    shutil.rmtree(run)
    assert classify(tmp_path / "whole.ckpt") == expected[0]


def test_backbone_of_another_run_is_rejected(isic, frozen_run, tmp_path):
    other = run_fit(isic, tmp_path, *FROZEN, "--seed_everything=1", "--trainer.max_epochs=1")  # its backbone is random
    foreign_checkpoint = shutil.copy(frozen_run / "checkpoints/best.ckpt", other / "checkpoints/stray.ckpt")
    assert "not the ones" in get_cli_error(
        "predict", "--ckpt_path", foreign_checkpoint, "--images", isic, "--out", tmp_path / "p.csv"
    )


def test_sweep_stores_backbone_once_and_run_directories_are_complete(isic, tmp_path, weights):
    study = {"base": str(TINY), "axes": {"seed_everything": [0, 1]}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    options = [*FROZEN, f"--data.root={isic}", f"--model.pretrained={weights}", "--out", tmp_path / "out"]
    wait_for_exit(start_cli("sweep", tmp_path / "study.yaml", *options))
    runs = [path.parent for path in tmp_path.glob("out/**/result.json")]
    assert len(runs) == 2 and not any(
        STEM_WEIGHT in read_weights(run, which) for run in runs for which in ("last", "best")
    )
    assert (runs[0] / "checkpoints/backbone.ckpt").samefile(runs[1] / "checkpoints/backbone.ckpt")
    moved = shutil.copytree(runs[0], tmp_path / "moved")
    shutil.rmtree(tmp_path / "out")
    weights.unlink()
    run_cli("predict", "--ckpt_path", get_last_checkpoint(moved), "--out", tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text() == (moved / "test_predictions.csv").read_text()
    assert "not a checkpoint" in get_cli_error("test", "--ckpt_path", moved / "checkpoints/backbone.ckpt")
