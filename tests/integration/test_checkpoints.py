"""What works from a checkpoint alone."""

import contextlib
import json
import os
import shutil
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from support import CLASSES, FROZEN, PREFIX, get_cli_error, get_last_checkpoint, read_result, run_cli, run_fit
from torchvision.transforms.functional import resized_crop

from lightning_modules import NoisyClassifier
from studies.prediction import Predictor


def test_validate_test_and_predict_use_split_of_run(isic, tmp_path):
    run = run_fit(isic, tmp_path, "--data.split=reference", "--data.split_seed=5", "--seed_everything=3",
              "--data.noise=datamodules.InstanceNoise", "--data.noise.rate=0.4")  # fmt: skip
    isolated_checkpoint = shutil.copy(get_last_checkpoint(run), tmp_path / "isolated.ckpt")
    for command in ("validate", "test", "predict"):
        run_cli(command, "--ckpt_path", isolated_checkpoint, "--out", tmp_path / command)
    validated = json.loads((tmp_path / "validate").read_text())
    assert validated["auroc_micro"] == pytest.approx(pd.read_csv(run / "metrics.csv")["val/auroc_micro"].iloc[-1])
    assert {"epoch": 1, **json.loads((tmp_path / "test").read_text())} == read_result(run)["test"]["last"]
    assert (tmp_path / "predict").read_text() == (run / "test_predictions.csv").read_text()
    assert "exists" in get_cli_error("predict", "--ckpt_path", isolated_checkpoint, "--out", tmp_path / "predict")
    assert "images, labels or split" in get_cli_error("test", "--ckpt_path", isolated_checkpoint, "--data.split_seed=0")
    assert "comes from the checkpoint" in get_cli_error(
        "test", "--ckpt_path", isolated_checkpoint, "--model.test_views=4"
    )


@pytest.mark.parametrize("fixture_name", ["run", "frozen_run"])
def test_python_and_onnx_reproduce_run_probabilities(isic, request, tmp_path, fixture_name):
    run = request.getfixturevalue(fixture_name)
    expected = pd.read_csv(run / "test_predictions.csv", index_col="image").head(5)
    files = [isic / f"{PREFIX}Test_Input/{name}.jpg" for name in expected.index]
    predictor = Predictor(get_last_checkpoint(run))
    actual = pd.DataFrame([predictor.classify(file) for file in files])
    np.testing.assert_allclose(
        actual[CLASSES], expected, atol=3e-3 if fixture_name == "frozen_run" else 1e-5
    )  # cached in float16
    assert predictor.classify(Image.open(files[0])) == predictor.classify(files[0])
    run_cli("export", "--ckpt_path", get_last_checkpoint(run), "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(None, {"images": torch.cat([predictor.prepare(file) for file in files]).numpy()})
    np.testing.assert_allclose(exported, actual, atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASSES


def test_nan_outputs_are_rejected(run, tmp_path):
    checkpoint = torch.load(get_last_checkpoint(run))
    checkpoint["state_dict"]["network.output.bias"][0] = torch.nan
    torch.save(checkpoint, tmp_path / "nan.ckpt")
    assert "NaN" in get_cli_error("test", "--ckpt_path", tmp_path / "nan.ckpt")


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_untrusted_checkpoint_runs_and_imports_nothing(run, tmp_path, monkeypatch):
    (tmp_path / "untrusted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "untrusted.ckpt"
    class_node = {"class_path": "untrusted.Thing"}

    def save_modified(modify):
        checkpoint = torch.load(get_last_checkpoint(run))
        modify(checkpoint)
        torch.save(checkpoint, path)
        return path

    save_modified(lambda stored: stored.update(extra=Payload(tmp_path / "ran")))
    assert "more than tensors" in get_cli_error("test", "--ckpt_path", path) and not (tmp_path / "ran").exists()

    def insert_class_paths(checkpoint):
        checkpoint["hyper_parameters"] |= {
            "loss": class_node,
            "_instantiator": "lightning.pytorch.cli.instantiate_module",
        }
        checkpoint["config"]["model"]["init_args"]["loss"] = checkpoint["config"]["trainer"]["callbacks"] = class_node
        checkpoint["config"]["data"]["init_args"] |= {
            "train_transforms": [class_node],
            "noise": class_node,
            "sampler": class_node,
        }

    assert NoisyClassifier.load_from_checkpoint(save_modified(insert_class_paths)).classes == CLASSES
    run_cli("test", "--ckpt_path", path)
    assert "untrusted.Thing" in get_cli_error("validate", "--ckpt_path", path)
    for noise_node in ("untrusted.Thing", json.dumps(class_node), {"init_args": class_node}):
        save_modified(lambda stored, noise=noise_node: stored["config"]["data"]["init_args"].update(noise=noise))
        assert "not imported" in get_cli_error("validate", "--ckpt_path", path)
    assert "untrusted.Thing" in get_cli_error(
        "test", "--ckpt_path", save_modified(lambda stored: stored["config"]["data"].update(class_node))
    )
    save_modified(lambda stored: stored["hyper_parameters"].update(backbone="hf-hub:untrusted/resnet18"))
    assert "no model" in get_cli_error("test", "--ckpt_path", path)
    assert "not imported" in get_cli_error(
        "test", "--ckpt_path", save_modified(lambda stored: stored.update(predicts_as="untrusted.Thing"))
    )
    nested_keys = {
        "noise.class_path": "untrusted.Thing",
        "train_transforms+": [class_node],
        "dict_kwargs": {"noise": class_node},
    }
    save_modified(lambda stored: stored["config"]["data"]["init_args"].update(nested_keys))
    with contextlib.suppress(SystemExit):
        run_cli("test", "--ckpt_path", path)
    assert "untrusted" not in sys.modules


def test_user_noise_class_is_trusted_through_config(isic, tmp_path):
    run = run_fit(isic, tmp_path, "--data.noise=user_classes.AllToFirstClass", "--trainer.max_epochs=1")
    run_cli(
        "validate",
        "--ckpt_path",
        get_last_checkpoint(run),
        "--config",
        run / "config.yaml",
        "--out",
        tmp_path / "scores",
    )
    assert [
        name for name, recall in json.loads((tmp_path / "scores").read_text())["recall"].items() if recall is not None
    ] == ["MEL"]


def test_balanced_divides_by_mean_validation_probabilities(isic, run, tmp_path):
    plain = pd.read_csv(run / "test_predictions.csv", index_col="image")
    expected = plain / pd.read_csv(run / "val_predictions.csv", index_col="image").mean()
    expected = expected.div(expected.sum(axis=1), axis=0)
    run_cli("predict", "--ckpt_path", get_last_checkpoint(run), "--balanced", "--out", tmp_path / "p.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv", index_col="image"), expected, atol=1e-5)
    probabilities = Predictor(get_last_checkpoint(run)).classify(
        isic / f"{PREFIX}Test_Input/{plain.index[0]}.jpg", balanced=True
    )
    assert probabilities == pytest.approx(expected.iloc[0].to_dict(), abs=1e-4)
    assert (expected.idxmax(axis=1) != plain.idxmax(axis=1)).any()


def test_eight_test_views_are_flips_of_image_and_central_crop(isic, tmp_path):
    run = run_fit(isic, tmp_path, *FROZEN, "--model.test_views=8", "--trainer.max_epochs=2")
    predictor = Predictor(get_last_checkpoint(run))
    stored = pd.read_csv(run / "test_predictions.csv", index_col="image")
    image = predictor.prepare(isic / f"{PREFIX}Test_Input/{stored.index[0]}.jpg")
    network = NoisyClassifier.load_from_checkpoint(get_last_checkpoint(run)).network
    centre = resized_crop(image / 255, 3, 3, 26, 26, [32, 32], antialias=False)
    views = [view.flip(axes) for view in (image, centre) for axes in ([], [2], [3], [2, 3])]
    expected = torch.stack([network(view)[0] for view in views]).mean(0).softmax(1).detach()
    np.testing.assert_allclose(stored.iloc[:1], expected, atol=1e-3)  # from cached features
    run_cli("export", "--ckpt_path", get_last_checkpoint(run), "--out", tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": image.numpy()})
    np.testing.assert_allclose(exported, expected, atol=1e-4)
