"""Training with the noise estimate, through the CLI."""

import json

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from lightning.pytorch import Trainer
from support import (
    FROZEN,
    HELD_OUT,
    NOISE,
    PREFIX,
    TINY,
    assert_same_run,
    build_fit_arguments,
    build_label_table,
    get_cli_error,
    get_last_checkpoint,
    read_history,
    read_result,
    run_cli,
    run_fit,
    write_isic,
)

import losses
from datamodules import ISIC2018DataModule
from lightning_modules import NoisyClassifier

ESTIMATION_MESSAGE = "Estimating the noise in"


def test_single_patient_class_is_learnt_and_not_flagged(isic, tmp_path, capsys):
    table = build_label_table(isic)
    table.loc[table["label"] == "VASC", "patient"] = "one"
    table["split"] = np.where(table["patient"].str.match("1[23]"), "test", "")
    table.loc[table["patient"].str.match("1[01]"), "split"] = "val"
    table.to_csv(tmp_path / "labels.csv", index=False)
    user_options = [
        "--data=datamodules.ImageTableDataModule",
        f"--data.table={tmp_path / 'labels.csv'}",
        *FROZEN,
        HELD_OUT,
    ]
    root = isic / f"{PREFIX}Training_Input"
    patient_images = table["image"][table["label"] == "VASC"]
    run_cli("audit", "--config", TINY, f"--data.root={root}", *user_options, "--out", tmp_path / "audit")
    assert f"{len(patient_images)} labels were not judged" in capsys.readouterr().out
    suspects = pd.read_csv(tmp_path / "audit/suspects.csv", index_col="image").loc[patient_images]
    assert set(suspects["status"]) == {"not judged"} and suspects["score"].isna().all()
    run = run_fit(root, tmp_path / "runs", *user_options, "--trainer.max_epochs=15")
    run_cli("predict", "--ckpt_path", get_last_checkpoint(run), "--images", root, "--out", tmp_path / "all.csv")
    assert (pd.read_csv(tmp_path / "all.csv", index_col="image").idxmax(axis=1)[patient_images] == "VASC").mean() > 0.7


def test_long_training_memorises_less_than_cross_entropy(tmp_path):
    root = write_isic(tmp_path / "data", lesions=400, tests=300)
    long = [*FROZEN, *NOISE, "--model.hidden=256", "--trainer.max_epochs=40", "--trainer.check_val_every_n_epoch=40"]
    held_out_run = run_fit(root, tmp_path / "ours", *long, HELD_OUT)
    plain = run_fit(root, tmp_path / "plain", *long)
    memorised = [read_history(run)["train/memorised"].iloc[-1] for run in (held_out_run, plain)]
    accuracy = [read_result(run)["test"]["last"]["accuracy"] for run in (held_out_run, plain)]
    assert memorised[0] < memorised[1] - 0.1 and accuracy[0] > accuracy[1] + 0.03
    low, high = read_result(held_out_run)["loss_diagnostics"]["noise_rate_interval"]
    assert low < read_result(held_out_run)["noise"]["realised_rate"] < high


@pytest.mark.parametrize("initialization", ["frozen", "pretrained", "from scratch"])
def test_estimate_is_computed_on_request_and_cached(isic, tmp_path, monkeypatch, capsys, initialization):
    monkeypatch.setenv("NOISYDERM_CACHE", str(tmp_path / "cache"))
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pth")
    pretrained = [f"--model.pretrained={tmp_path / 'weights.pth'}", "--model.held_out_layers=[1,2]"]
    options = [*{"frozen": FROZEN, "pretrained": pretrained, "from scratch": []}[initialization], *NOISE]

    def run_case(name, *extra):
        directory = run_fit(isic, tmp_path / name, *options, "--trainer.max_epochs=2", *extra)
        printed = capsys.readouterr()
        return directory, ESTIMATION_MESSAGE in printed.err, "etween " in printed.out or "no relation" in printed.out

    plain, was_estimated, was_reported = run_case("plain")
    assert not was_estimated and not was_reported and read_result(plain)["loss_diagnostics"] == {}
    first, was_estimated, was_reported = run_case("first", HELD_OUT)
    assert was_estimated and was_reported
    second, was_estimated, _ = run_case("second", HELD_OUT)
    assert not was_estimated
    assert_same_run(first, second)
    user_run, was_estimated, _ = run_case("own", "--model.loss=user_classes.agreed_only", "--model.optimizer.lr=0.1")
    assert not was_estimated and read_result(user_run)["loss_diagnostics"] == read_result(first)["loss_diagnostics"]
    assert run_case("other labels", HELD_OUT, "--data.noise.rate=0.2")[1]
    for path in tmp_path.glob("cache/estimates-*/*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    if initialization == "frozen":
        assert_same_run(run_case("damaged cache", HELD_OUT)[0], first)
    run_cli("cache", "--clear", "estimates")
    assert not list(tmp_path.glob("cache/estimates-*/*.npz"))


def test_validation_labels_do_not_affect_training(isic, tmp_path):
    noisy, clean = (
        run_fit(isic, tmp_path / flag, *FROZEN, *NOISE, HELD_OUT, f"--data.clean_validation={flag}")
        for flag in ("false", "true")
    )
    assert read_result(noisy)["val"] != read_result(clean)["val"]
    assert (noisy / "test_predictions.csv").read_text() == (clean / "test_predictions.csv").read_text()


def test_absent_estimate_is_not_reported(isic, tmp_path, capsys):
    run = run_fit(isic, tmp_path, *FROZEN, "--model.loss=losses.NoiseAdaptiveLoss", "--model.loss.warmup_epochs=9")
    assert read_result(run)["loss_diagnostics"] == {} and "Estimated" not in capsys.readouterr().out
    stored_diagnostics = {"noise_rate": 0.0, "noise_matrix": np.eye(7).tolist()}
    (run / "result.json").write_text(json.dumps(read_result(run) | {"loss_diagnostics": stored_diagnostics}))
    run_cli("report", tmp_path)
    assert "Estimated noise" not in (tmp_path / "report/index.html").read_text()


def test_held_out_loss_rejects_multi_label_data(tmp_path):
    options = ["--data=datamodules.DemoDataModule", "--data.lesions=100", "--data.multi_label=true"]
    arguments = build_fit_arguments(".", tmp_path, *options, "--model.loss=user_classes.agreed_only")
    assert "for one class an image" in get_cli_error(*arguments)


def test_fine_tuned_checkpoint_needs_initial_weights_for_estimation(isic, run):
    data = ISIC2018DataModule(str(isic), image_size=32, batch_size=16, val_fraction=0.2)

    def train_model(**arguments):
        model = NoisyClassifier.load_from_checkpoint(
            get_last_checkpoint(run), loss=losses.HeldOutLoss(), **arguments
        ).train()
        Trainer(max_steps=1, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(model, data)
        return model

    with pytest.raises(ValueError, match="as it was before training"):
        train_model()
    assert "noise_rate" in train_model(pretrained=False).diagnostics(0)
