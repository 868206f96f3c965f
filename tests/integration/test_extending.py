"""A researcher's own loss, method, sampler, callbacks and loggers, through the CLI."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import user_classes
import yaml
from support import (
    CO_TEACHING,
    FROZEN,
    NOISE,
    PREFIX,
    TINY,
    assert_resumes_exactly,
    build_fit_arguments,
    get_cli_error,
    get_last_checkpoint,
    read_history,
    read_result,
    read_weights,
    run_cli,
    run_fit,
    start_cli,
    wait_for_exit,
)

from lightning_modules import NoisyClassifier
from studies.prediction import Predictor
from studies.sweep.study_file import read_study

CENTRES = ["--model.loss=user_classes.CentreLoss"]
FOUR_EPOCHS = [*NOISE, "--trainer.max_epochs=4"]


@pytest.mark.parametrize(
    "options",
    [
        [*CO_TEACHING, "--model.ema_decay=0.9", "--model.loss=losses.ELRLoss"],
        [*FROZEN, *CO_TEACHING, "--model.loss=losses.HeldOutLoss"],
        CENTRES,
        [*FROZEN, "--model.mixup=0.4", "--model.loss=losses.HeldOutLoss", "--model.monitor=val/loss"],
        [*FROZEN, "--data.sampler=user_classes.OnlyClass"],
    ],
)
def test_extensions_resume_exactly(isic, tmp_path, options):
    assert_resumes_exactly(isic, tmp_path, *options, *FOUR_EPOCHS)


def test_method_and_parametric_loss_work_in_sweep_and_report(isic, tmp_path):
    co_teaching = {"class_path": "lightning_modules.CoTeaching", "init_args": {"forget_rate": 0.3}}
    axes = {
        "model": {"plain": "lightning_modules.NoisyClassifier", "co-teaching": co_teaching},
        "model.loss": {"centres": "user_classes.CentreLoss"},
    }
    study = {"base": str(TINY), "set": {"data.root": str(isic)}, "axes": axes}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    wait_for_exit(start_cli("sweep", tmp_path / "study.yaml", "--out", tmp_path / "out"))
    run_cli("report", tmp_path / "out")
    reported = pd.read_csv(tmp_path / "out/report/runs.csv", index_col="method")
    assert reported.index.tolist() == ["plain, centres", "co-teaching, centres"]
    for name, has_peer in zip(reported["run"], (False, True), strict=True):
        run = next((tmp_path / "out").rglob(name))
        weights = read_weights(run)
        assert read_result(run)["settings"]["model.backbone"] == "test_resnet"  # the base's settings are kept
        assert weights["loss.function.centres"].any(1).all() and ("peer.output.bias" in weights) == has_peer
        assert read_result(run)["val"]["last"]["accuracy"] in reported["val_accuracy_last"].map(pytest.approx).tolist()


@pytest.mark.parametrize(
    ("options", "is_builtin"),
    [
        (CO_TEACHING, True),
        (["--model=user_classes.Flooding", "--model.level=0.5", "--model.loss=losses.GCELoss"], True),
        (["--model=user_classes.Tempered", "--model.temperature=3"], False),
    ],
)
def test_subclass_checkpoint_reproduces_run_predictions(isic, tmp_path, options, is_builtin):
    run = run_fit(isic, tmp_path / "runs", *options)
    images = isic / f"{PREFIX}Test_Input"
    expected = pd.read_csv(run / "test_predictions.csv", index_col="image")
    source = ["--ckpt_path", get_last_checkpoint(run)]
    if not is_builtin:
        assert "user_classes.Tempered, which is not imported" in get_cli_error("test", *source)
        source += ["--config", run / "config.yaml"]
    for name, more in {"split.csv": [], "directory.csv": ["--images", images]}.items():
        run_cli("predict", *source, *more, "--out", tmp_path / name)
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / name, index_col="image"), expected)
    predictor = Predictor(
        (NoisyClassifier if is_builtin else user_classes.Tempered).load_from_checkpoint(get_last_checkpoint(run))
    )
    image = images / f"{expected.index[0]}.jpg"
    assert predictor.classify(image) == pytest.approx(expected.iloc[0].to_dict(), abs=1e-5)
    if options is CO_TEACHING:
        run_cli("export", *source, "--out", tmp_path / "model.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        exported = session.run(None, {"images": predictor.prepare(image).numpy()})[0]
        np.testing.assert_allclose(exported, expected.head(1), atol=1e-4)
        assert read_result(run)["loss"] == "CoTeaching(CrossEntropyLoss)"
    elif is_builtin:
        assert read_history(run)["train/level"].tolist() == [0.5, 0.5]


def test_sampler_selects_training_rows(isic, tmp_path):
    options = [*FROZEN, "--data.sampler=user_classes.OnlyClass", "--model.loss=user_classes.only_class_five"]
    assert read_result(run_fit(isic, tmp_path, *options, "--data.sampler.number=5"))["epochs"] == 6
    with pytest.raises(AssertionError):
        run_fit(isic, tmp_path, *options)


@pytest.mark.parametrize(
    ("options", "selector"),
    [(["val/loss"], "idxmin"), (["val/loss", "--model.monitor_mode=max"], "idxmax"), (["val/recall/NV"], "idxmax")],
)
def test_monitor_selects_best_checkpoint(isic, tmp_path, options, selector):
    run = run_fit(isic, tmp_path, *FROZEN, "--model.monitor", *options)
    assert read_result(run)["test"]["best"]["epoch"] == getattr(read_history(run)[options[0]], selector)()


def test_user_checkpoint_callback_and_logger_work(isic, tmp_path):
    checkpoint_callback = {
        "class_path": "ModelCheckpoint",
        "init_args": {"monitor": "val/loss", "save_top_k": 2, "save_last": True},
    }
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": str(tmp_path / "logs")}}
    run = run_fit(
        isic,
        tmp_path / "runs",
        *FROZEN,
        f"--trainer.callbacks=[{checkpoint_callback}, LearningRateMonitor]",
        f"--trainer.logger={logger}",
    )
    kept = sorted((run / "checkpoints/own").glob("epoch*.ckpt"))
    assert {torch.load(path)["epoch"] for path in kept} == set(read_history(run)["val/loss"].nsmallest(2).index)
    run_cli("test", "--ckpt_path", kept[0])
    logged = pd.read_csv(next((tmp_path / "logs").rglob("metrics.csv")))
    for key in ("val/accuracy", "train/loss"):
        assert logged[key].dropna().tolist() == pytest.approx(read_history(run)[key].tolist())
    assert logged["test/last/accuracy"].dropna().tolist() == [read_result(run)["test"]["last"]["accuracy"]]


def test_subclass_keeps_its_defaults_and_fixed_settings(isic, tmp_path):
    run = run_fit(isic, tmp_path, "--model=user_classes.FixedSettings")
    settings = read_result(run)["settings"]
    assert (settings["model.mixup"], settings["model.dropout"], settings["model.backbone"]) == (0.4, 0.1, "test_resnet")
    assert read_history(run)["train/epoch_again"].tolist() == [0, 1]
    run_cli("report", tmp_path)


def test_frozen_subclass_gets_images_in_overridden_forward(isic, tmp_path):
    run = run_fit(isic, tmp_path, *FROZEN, "--model=user_classes.Mirrored")
    expected = pd.read_csv(run / "test_predictions.csv", index_col="image").iloc[0]
    predictor = Predictor(user_classes.Mirrored.load_from_checkpoint(get_last_checkpoint(run)))
    assert predictor.classify(isic / f"{PREFIX}Test_Input/{expected.name}.jpg") == pytest.approx(
        expected.to_dict(), abs=1e-4
    )


def test_transfer_hook_subclass_never_runs_without_its_hook(isic, tmp_path):
    run = run_fit(isic, tmp_path, "--model=user_classes.Inverted")
    source = ["--ckpt_path", get_last_checkpoint(run), "--out", tmp_path / "out"]
    assert "not imported" in get_cli_error("predict", *source)
    assert "transfer hook" in get_cli_error("export", *source, "--config", run / "config.yaml")
    run_cli("predict", *source, "--config", run / "config.yaml")
    assert (tmp_path / "out").read_text() == (run / "test_predictions.csv").read_text()


def test_method_axis_keeps_applicable_settings(tmp_path):
    axes = {"model": {"plain": None, "co-teaching": "lightning_modules.CoTeaching"}}
    study = {"base": str(TINY), "set": {"model.forget_rate": 0.4}, "axes": axes}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    plain, co_teaching = (trial.config["model"]["init_args"] for trial in read_study(tmp_path / "study.yaml").trials)
    assert plain["backbone"] == "test_resnet" and co_teaching == plain | {"forget_rate": 0.4}


def test_unscaled_float_images_in_training_step_are_rejected(isic, tmp_path):
    error = get_cli_error(*build_fit_arguments(isic, tmp_path, "--model=user_classes.UnscaledBlend"))
    assert "floats in [0, 1]" in error and "by 255" in error
