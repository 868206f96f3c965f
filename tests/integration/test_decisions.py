"""calibrate, applying its decision, and scoring an external data set."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn import metrics
from support import (
    CLASSES,
    FROZEN,
    PREFIX,
    ROOT,
    build_label_table,
    build_table_options,
    get_cli_error,
    get_last_checkpoint,
    read_result,
    run_cli,
    run_fit,
)

from datamodules.sources.demo import draw_lesion
from studies.prediction import Predictor


@pytest.fixture(scope="module")
def calibrated(frozen_run, tmp_path_factory):
    run = shutil.copytree(frozen_run, tmp_path_factory.mktemp("calibrated") / "run")
    run_cli("calibrate", run, "--positive", "nv", "mel", "--sensitivity", 0.6, "--confidence", 0.8)
    return run, json.loads((run / "decision.json").read_text())


def test_all_interfaces_apply_same_decision(isic, calibrated, tmp_path):
    run, decision = calibrated
    images = isic / f"{PREFIX}Test_Input"
    decision_options = ["--ckpt_path", get_last_checkpoint(run), "--decision", run / "decision.json"]
    run_cli("predict", *decision_options, "--images", images, "--out", tmp_path / "p.csv")
    table = pd.read_csv(tmp_path / "p.csv", index_col="image")
    refer = table.pop("refer")
    raw = pd.read_csv(run / "test_predictions.csv", index_col="image")
    expected = raw ** decision["scale"] * np.exp(decision["shifts"])
    np.testing.assert_allclose(table, expected.div(expected.sum(axis=1), axis=0), atol=3e-3)
    assert refer.tolist() == (table["MEL"] + table["NV"] >= decision["threshold"]).tolist() and 0 < refer.mean() < 1
    positive = pd.read_csv(run / "labels.csv", index_col="image")["original_label"][table.index].isin(["MEL", "NV"])
    test = decision["scores"]["test"]
    expected_scores = [
        metrics.recall_score(positive, refer),
        metrics.recall_score(~positive, ~refer),
        metrics.precision_score(positive, refer),
    ]
    assert [test["sensitivity"], test["specificity"], test["ppv"]] == pytest.approx(expected_scores)
    assert test["ppv_interval"][0] < test["ppv"] <= test["ppv_interval"][1] and (run / "decision.png").exists()

    predictor = Predictor(get_last_checkpoint(run), decision=run / "decision.json")
    files = [images / f"{name}.jpg" for name in table.index]
    assert [predictor.refer(file) for file in files] == refer.tolist()
    assert predictor.classify(files[0]) == pytest.approx(table.iloc[0].to_dict(), abs=1e-5)
    run_cli("export", *decision_options, "--out", tmp_path / "model.onnx")
    inputs = {"images": torch.cat([predictor.prepare(file) for file in files]).numpy()}
    probabilities, referred = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        ["probabilities", "refer"], inputs
    )
    np.testing.assert_allclose(probabilities, table, atol=1e-4)
    assert referred.tolist() == refer.tolist()
    content = (tmp_path / "model.onnx").read_bytes()
    for path in (ROOT, sys.prefix, sys.base_prefix, Path.home(), run, "site-packages"):
        assert str(path).encode() not in content
    exported = onnx.load_from_string(content)
    expected_keys = {"classes", "task", "class_prior", "decision", "resize_mode", "bit_depth"}
    assert {entry.key for entry in exported.metadata_props} == expected_keys
    for value in (*exported.graph.input, *exported.graph.output):
        assert value.type.tensor_type.shape.dim[0].dim_param == "batch"


def test_decision_is_rejected_for_other_weights(run, calibrated, tmp_path):
    options = [
        "--ckpt_path",
        get_last_checkpoint(run),
        "--decision",
        calibrated[0] / "decision.json",
        "--out",
        tmp_path / "p.csv",
    ]
    assert "other weights" in get_cli_error("predict", *options)


def test_calibrate_warns_on_few_positives_prefers_verified_labels_and_ignores_test_labels(calibrated, tmp_path, capsys):
    run = shutil.copytree(calibrated[0], tmp_path / "run")

    def run_calibrate(sensitivity):
        run_cli("calibrate", run, "--positive", "NV", "MEL", "--sensitivity", sensitivity, "--confidence", 0.8)
        return json.loads((run / "decision.json").read_text())

    assert not run_calibrate(0.99)["wanted"]["promised"] and "too few positives" in capsys.readouterr().out
    labels = pd.read_csv(run / "labels.csv")
    labels.loc[labels["split"] == "test", ["given_label", "original_label"]] = "DF"
    labels.to_csv(run / "labels.csv", index=False)
    assert run_calibrate(0.6)["threshold"] == calibrated[1]["threshold"]
    labels.assign(verified=(labels["given_label"] == labels["original_label"]).astype(int)).to_csv(
        run / "labels.csv", index=False
    )
    decision = run_calibrate(0.6)
    assert (
        decision["wanted"]["threshold_from"] == "verified labels"
        and decision["threshold"] != calibrated[1]["threshold"]
    )
    assert "not among the model's" in get_cli_error("calibrate", run, "--positive", "SCC", "--sensitivity", 0.9)


@pytest.fixture
def external_dataset(tmp_path):
    labels = CLASSES * 4
    for index, label in enumerate(labels):
        Image.fromarray(draw_lesion(label, 1000 + index, 0)).resize((64, 48)).save(tmp_path / f"h{index:02}.png")
    return pd.DataFrame(
        {"image": [f"h{index:02}" for index in range(28)], "dx": labels, "split": ["train", "test"] * 14}
    )


def test_external_dataset_is_scored_by_class_name(calibrated, external_dataset, tmp_path):
    run = calibrated[0]
    external_labels = (
        external_dataset["dx"].str.lower().replace("mel", "melanoma").mask(external_dataset.index == 27, "")
    )
    external_dataset.assign(dx=external_labels).to_csv(tmp_path / "other.csv", index=False)
    command = ["test", "--ckpt_path", get_last_checkpoint(run), "--images", tmp_path, "--table", tmp_path / "other.csv"]
    assert "melanoma" in get_cli_error(*command) and "did not write" in get_cli_error(
        *command, "--out", tmp_path / "other.csv"
    )
    run_cli(*command, "--rename", "melanoma=MEL", "--decision", run / "decision.json", "--out", tmp_path / "s.json")
    scores = json.loads((tmp_path / "s.json").read_text())
    predictor = Predictor(get_last_checkpoint(run))
    predicted = pd.DataFrame(
        [predictor.classify(tmp_path / f"{name}.png") for name in external_dataset["image"][:27]]
    ).idxmax(axis=1)
    assert scores["images"] == 27 and scores["decision"]["positives"] == 8
    for name, score in (("accuracy", metrics.accuracy_score), ("balanced_accuracy", metrics.balanced_accuracy_score)):
        assert scores[name] == pytest.approx(score(external_dataset["dx"][:27], predicted))
        assert scores["intervals"][name][0] < scores[name] < scores["intervals"][name][1]
    run_cli(*command, "--rename", "melanoma=", "--out", tmp_path / "s.json")
    scores = json.loads((tmp_path / "s.json").read_text())
    assert (scores["untested_classes"], scores["balanced_accuracy"], scores["images"]) == (["MEL"], None, 23)


def test_external_dataset_with_training_images_is_rejected(isic, frozen_run, tmp_path):
    build_label_table(isic).to_csv(tmp_path / "training.csv", index=False)
    assert "was trained" in get_cli_error(
        "test", "--ckpt_path", get_last_checkpoint(frozen_run), "--images", isic, "--table", tmp_path / "training.csv"
    )


def test_external_dataset_with_resaved_training_image_is_rejected(isic, frozen_run, external_dataset, tmp_path):
    trained = pd.read_csv(frozen_run / "labels.csv").query("split == 'train'")["image"].iloc[0]
    Image.open(next(isic.rglob(f"{trained}.jpg"))).resize((96, 72)).save(tmp_path / "h00.png")
    external_dataset.to_csv(tmp_path / "other.csv", index=False)
    command = [
        "test",
        "--ckpt_path",
        get_last_checkpoint(frozen_run),
        "--images",
        tmp_path,
        "--table",
        tmp_path / "other.csv",
    ]
    assert f"(1):\n  h00, like {trained}" in get_cli_error(*command)


def test_calibrate_replaces_only_figures_that_it_wrote(frozen_run, tmp_path):
    command = ["calibrate", frozen_run, "--positive=NV", "--sensitivity=0.5", "--out", tmp_path / "d.json"]
    run_cli(*command)
    run_cli(*command)
    (tmp_path / "d.pdf").write_text("user content")
    assert "d.pdf" in get_cli_error(*command) and (tmp_path / "d.pdf").read_text() == "user content"


def test_untested_class_is_reported_and_voids_class_means(isic, tmp_path, capsys):
    table = build_label_table(isic)
    table["split"] = np.where((table["patient"].astype(int) >= 110) & (table["label"] != "MEL"), "test", "")
    table.to_csv(tmp_path / "labels.csv", index=False)
    run = run_fit(
        isic,
        tmp_path / "runs",
        *build_table_options(isic, tmp_path / "labels.csv")[2:],
        *FROZEN,
        "--trainer.max_epochs=1",
    )
    scores = read_result(run)["test"]["last"]
    assert [scores["balanced_accuracy"], scores["auroc_macro"], scores["balanced_rule"]["balanced_accuracy"]] == [
        None
    ] * 3
    assert "Not tested, for lack of images: MEL" in capsys.readouterr().out
    run_cli("report", tmp_path / "runs")
    assert "for lack of images: MEL" in (tmp_path / "runs/report/index.html").read_text()
    assert pd.read_csv(tmp_path / "runs/report/runs.csv")["balanced_accuracy_last"].isna().all()
