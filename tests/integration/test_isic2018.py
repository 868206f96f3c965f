import hashlib
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from mock_mirror import serve_files
from support import (
    CLASSES,
    PREFIX,
    build_fit_arguments,
    build_label_table,
    get_cli_error,
    get_truth_path,
    read_result,
    run_cli,
    run_fit,
)

from datamodules import ISIC2018DataModule
from datamodules.sources.isic2018 import METADATA


def load_table(root, **options):
    return ISIC2018DataModule(str(root), **options).table.drop(columns="file")


@pytest.fixture
def isic_copy(isic, tmp_path):
    return shutil.copytree(isic, tmp_path / "data")


def zip_directories(root):
    for directory in [path for path in root.iterdir() if path.is_dir()]:
        shutil.make_archive(directory, "zip", root, directory.name)
        shutil.rmtree(directory)
    return root


def test_lesions_have_one_split_and_test_set_is_official(isic):
    table = load_table(isic)
    assert table.groupby(table["image"].str[:-1])["split"].nunique().max() == 1
    assert (
        table["image"][table["split"] == "test"].tolist() == pd.read_csv(get_truth_path(isic, "Test"))["image"].tolist()
    )


def rename_images(root, names):
    for file in list(root.rglob("*.jpg")):
        file.rename(file.with_stem(names.get(file.stem, file.stem)))
    for table in root.rglob("*.csv"):
        pd.read_csv(table).replace(names).to_csv(table, index=False)


def test_same_lesion_pairs_merge_groups(isic_copy):
    assert len(METADATA["same_lesion"]) == 18
    names = {"ISIC_0000010": "ISIC_0033481", "ISIC_0000110": "ISIC_0033421"}
    rename_images(isic_copy, names)
    assert load_table(isic_copy).set_index("image")["group"][list(names.values())].nunique() == 1


def test_fit_reports_known_near_duplicates_without_changing_split(isic_copy, tmp_path, capsys, monkeypatch):
    assert len(METADATA["near_duplicates"]) == 178
    training_names = ["ISIC_0034309", "ISIC_0034045", "ISIC_0025373", "ISIC_0034019"]
    test_names = ["ISIC_0036046", "ISIC_0035788", "ISIC_0035064", "ISIC_0035973"]
    old_names = ["ISIC_0000010", "ISIC_0000020", "ISIC_0000030", "ISIC_0000050"]
    old_names += ["ISIC_0001410", "ISIC_0001420", "ISIC_0001430", "ISIC_0001440"]
    rename_images(isic_copy, dict(zip(old_names, training_names + test_names, strict=True)))
    run_fit(isic_copy, tmp_path / "runs", "--trainer.max_epochs=1")
    assert "near-duplicates on two sides of the given split: 4." in capsys.readouterr().out
    table = load_table(isic_copy)
    monkeypatch.setattr(ISIC2018DataModule, "known_near_duplicates", ())
    pd.testing.assert_frame_equal(table, load_table(isic_copy))


def test_zipped_data_and_reordered_columns_give_same_table(isic, isic_copy):
    pd.read_csv(get_truth_path(isic_copy))[["image", *sorted(CLASSES)]].to_csv(get_truth_path(isic_copy), index=False)
    with get_truth_path(isic_copy, "Test").open("a") as file:
        file.write("ISIC_0035068,0.0,1.0,0.0,0.0,0.0,0.0,0.0\n")  # unscored, and without an image in some copies
    pd.testing.assert_frame_equal(load_table(zip_directories(isic_copy)), load_table(isic))


def build_ham10000_metadata(isic):
    table = build_label_table(isic)
    return pd.DataFrame(
        {
            "lesion_id": "HAM_0000" + table["patient"],
            "image_id": table["image"],
            "dx": table["label"].str.lower(),
            "dx_type": "histo",
        }
    )


def test_kaggle_layout_is_read(isic, tmp_path):
    for directory in ("HAM10000_images_part_1", "ham10000_images_part_1"):
        shutil.copytree(isic / f"{PREFIX}Training_Input", tmp_path / directory, dirs_exist_ok=True)
    build_ham10000_metadata(isic).to_csv(tmp_path / "HAM10000_metadata.csv", index=False)
    data = ISIC2018DataModule(str(tmp_path))
    assert data.table["label"].tolist() == build_label_table(isic)["label"].tolist() and data.classes == CLASSES
    assert data.test_set_name == "held out by group" and data.table.groupby("group")["split"].nunique().max() == 1


def test_dataverse_layout_is_read(isic, isic_copy):
    test = pd.read_csv(get_truth_path(isic_copy, "Test"), index_col="image").idxmax(axis=1).str.lower()
    for table in list(isic_copy.rglob("*.csv")):
        table.unlink()
    build_ham10000_metadata(isic).to_csv(isic_copy / "HAM10000_metadata", sep="\t", quoting=1, index=False)
    pd.DataFrame({"lesion_id": "T" + test.index, "image_id": test.index, "dx": test}).to_csv(
        isic_copy / f"{PREFIX}Test_GroundTruth.csv", index=False
    )
    (isic_copy / "__MACOSX").mkdir()
    (isic_copy / "__MACOSX/._ISIC_0000000.jpg").write_bytes(b"metadata")
    assert ISIC2018DataModule(str(isic_copy)).clean_split.identity == ISIC2018DataModule(str(isic)).clean_split.identity


def test_reference_split_reports_leakage(isic, tmp_path, capsys):
    run = run_fit(isic, tmp_path, "--data.split=reference", "--trainer.max_epochs=1")
    images = np.array(sorted(build_label_table(isic)["image"]))
    expected = set(images[np.random.RandomState(0).permutation(175)[:44]])
    assert set(pd.read_csv(run / "test_predictions.csv")["image"]) == expected
    leaked = sum(image[:-1] in {other[:-1] for other in set(images) - expected} for image in expected)
    assert read_result(run)["data"]["leaked_test_images"] == leaked > 0
    assert f"leaks: {leaked} test images" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda root: (root / f"{PREFIX}Training_Input/ISIC_0000010.jpg").unlink(), "line 4: no image 'ISIC_0000010'"),
        (
            lambda root: (root / f"{PREFIX}Test_Input/ISIC_0001410.jpg").write_text("text"),
            "ISIC_0001410.jpg: not an image",
        ),
        (
            lambda root: os.truncate(root / f"{PREFIX}Test_Input/ISIC_0001410.jpg", 700),
            "ISIC_0001410.jpg: image file is truncated",
        ),
        (lambda root: (root / f"{PREFIX}Training_LesionGroupings.csv").unlink(), "LesionGroupings.csv"),
        (lambda root: get_truth_path(root, "Test").unlink(), "Test_GroundTruth.csv"),
        (lambda root: (root / "broken.zip").write_text("PK"), "broken.zip is not a whole zip"),
    ],
)
def test_damaged_data_error_names_file(isic_copy, tmp_path, damage, message):
    damage(isic_copy)
    assert message in get_cli_error(*build_fit_arguments(isic_copy, tmp_path / "runs"))
    assert not (tmp_path / "runs").exists()


def test_fit_downloads_once_and_logs_licence(isic_copy, tmp_path, monkeypatch, capsys):
    files = {file.name: file.read_bytes() for file in zip_directories(isic_copy).iterdir()}
    checksums = {name: hashlib.sha256(files[PREFIX + name]).hexdigest() for name in METADATA["sha256"]}
    monkeypatch.setitem(METADATA, "sha256", checksums)
    with serve_files(files) as mirror:
        options = ["--data.download=true", f"--data.mirror={mirror.url}", "--trainer.max_epochs=1"]
        for name in ("first", "second"):
            run = run_fit(tmp_path / "new", tmp_path / name, *options)
    assert len(mirror.offsets) == 5 and sum(read_result(run)["data"]["counts"]["test"]) == 71
    stderr = capsys.readouterr().err
    assert "CC BY-NC 4.0" in stderr and f"Downloading {PREFIX}Training_Input.zip" in stderr


def test_predictions_have_row_for_each_ground_truth_row(isic, tmp_path):
    root = shutil.copytree(isic, tmp_path / "data")
    with get_truth_path(root, "Test").open("a") as file:
        file.write("ISIC_0035068,0.0,1.0,0.0,0.0,0.0,0.0,0.0\n")
    run = run_fit(root, tmp_path / "runs", "--trainer.max_epochs=1")
    truth = pd.read_csv(get_truth_path(root, "Test"))
    written = pd.read_csv(run / "test_predictions.csv")
    assert list(written) == list(truth) and sorted(written["image"]) == sorted(truth["image"])
    assert read_result(run)["data"]["images"]["test"] == len(truth) - 1
    run_cli("calibrate", run, "--positive=NV", "--sensitivity=0.5")
