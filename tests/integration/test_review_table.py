"""`review` writes a table back as it was read, and its next step reads that table as the audit did."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from support import FROZEN, TINY, build_table_options, find_only_run, get_last_checkpoint, run_cli

from studies.prediction import Predictor

INDICES = np.arange(60)
LABELS = np.array(["naevus", "mélanome"])[INDICES % 2]
TABLE = pd.DataFrame({"image": [f"im{index:02}.png" for index in INDICES], "label": LABELS})
QUICK = [*FROZEN, "--trainer.max_epochs=1", "--data.join_copies=false"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Portrait 16-bit images, whose class is their brightness."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    (tmp_path / "images").mkdir()
    for index, name in enumerate(TABLE["image"]):
        Image.fromarray(rng.integers(0, (1000, 4000)[index % 2], (48, 24), np.uint16)).save(f"images/{name}")
    return tmp_path / "images"


def review_images(capsys, options, output="corrected.csv", image="im00"):
    """Audit, relabel ``image`` and keep another in two files of choices, and train as `review` says."""
    run_cli("audit", *options, *QUICK, "--out=audit")
    source = json.loads(Path("audit/source.json").read_text())
    kept = next(name for name, fields in source["images"].items() if fields["label"] == "mélanome")
    for reviewer, name, decision in [("a", image, "relabel"), ("b", kept, "keep")]:
        choice = {
            "image": name,
            "asked": "",
            "decision": decision,
            "label": "mélanome",
            "reviewer": reviewer,
            "time": 1,
        }
        with open(f"{reviewer}.json", "w") as file:
            json.dump(
                {"format": "noisyderm-choices", "version": 1, "audit": source["audit"], "choices": [choice]}, file
            )
    capsys.readouterr()
    run_cli("review", "audit", "--choices=a.json", "--choices=b.json", "--out", output)
    run_cli("fit", *shlex.split(capsys.readouterr().out.splitlines()[-1]))
    actual = pd.read_csv(find_only_run("runs") / "labels.csv", index_col="image")
    expected = pd.DataFrame(source["images"]).T.loc[actual.index]
    assert len(actual) == 60 and actual["split"].tolist() == expected["split"].tolist()
    assert actual.index[actual["given_label"] != expected["label"]].tolist() == [image]
    return actual


def test_marks_separator_and_options_are_kept(root, capsys):
    marks = pd.get_dummies(TABLE["label"]).map({True: "X", False: ""}.get)
    table = TABLE[["image"]].join(marks).assign(histology=(INDICES >= 50).astype(int), split="train")
    table.to_csv("labels.csv", sep=";", index=False, encoding="cp1252")
    options = ["--data.verified_column=histology", "--data.split_column=", "--data.encoding=cp1252"]
    labels = review_images(capsys, [*build_table_options(root, "labels.csv"), *options])
    assert labels["verified"].sum() == 12
    text = (root.parent / "corrected.csv").read_text("utf-8")
    assert text.startswith("\ufeffimage;mélanome;naevus;") and "\nim00.png;X;;0;train;" in text


def test_parquet_with_list_cells_is_written_back(root, capsys):
    TABLE.assign(label=[[label] for label in LABELS]).to_parquet("labels.parquet")
    review_images(capsys, build_table_options(root, "labels.parquet"), "corrected.parquet")
    assert pd.read_parquet("corrected.parquet")["label"][0] == '["mélanome"]'


def test_class_directories_become_a_table(root, capsys):
    for name, label in TABLE.to_numpy():
        (root / label).mkdir(exist_ok=True)
        (root / name).rename(root / label / name)
    review_images(capsys, ["--config", TINY, "--data=datamodules.ImageFolderDataModule", f"--data.root={root}"])


def test_one_image_of_a_labelled_directory_is_relabelled_alone(root, capsys):
    studies = [f"study_{index % 20:02}" for index in INDICES]
    for name, study in zip(TABLE["image"], studies, strict=True):
        (root / study).mkdir(exist_ok=True)
        (root / name).rename(root / study / name)
    pd.DataFrame({"path": studies[:20], "label": LABELS[:20]}).to_csv("labels.csv", index=False)
    assert review_images(capsys, build_table_options(root, "labels.csv"))["group"].nunique() == 20


def test_inference_prepares_images_as_training_did(root):
    TABLE.to_csv("labels.csv", index=False)
    run_cli("fit", *build_table_options(root, "labels.csv"), *QUICK, "--data.resize_mode=null")
    run = find_only_run("runs")
    expected = pd.read_csv(run / "test_predictions.csv", index_col="image")
    run_cli("predict", "--ckpt_path", get_last_checkpoint(run), "--images", root)
    np.testing.assert_allclose(
        pd.read_csv("predictions.csv", index_col="image").loc[expected.index], expected, atol=2e-3
    )
    predictor = Predictor(get_last_checkpoint(run))
    images = torch.cat([predictor.prepare(root / f"{name}.png") for name in expected.index])
    assert not images[:, :, :, 0].any() and images.flatten(1).amax(1).min() < 70  # padded, and on one scale
    run_cli("export", "--ckpt_path", get_last_checkpoint(run))
    session = onnxruntime.InferenceSession("model.onnx")
    np.testing.assert_allclose(session.run(None, {"images": images.numpy()})[0], expected, atol=2e-3)
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["resize_mode"], metadata["bit_depth"]) == ("pad", "12")

    checkpoint = torch.load(get_last_checkpoint(run))
    del checkpoint["resize_mode"], checkpoint["bit_depth"]  # as release 0.6.0 wrote it
    torch.save(checkpoint, "older.ckpt")
    image = Predictor("older.ckpt").prepare(root / "im00.png")
    assert image[:, :, :, 0].any() and image.max() > 200
