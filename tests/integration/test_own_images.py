import shutil

import pandas as pd
import pytest
from support import (
    FROZEN,
    PREFIX,
    TINY,
    assert_same_run,
    build_label_table,
    find_only_run,
    read_result,
    run_cli,
    run_fit,
)

from datamodules import ImageFolderDataModule, ImageTableDataModule, InputError
from studies.runs.results.formatting import format_data


@pytest.fixture
def images(isic):
    return isic / f"{PREFIX}Training_Input"


def load_table(root, content, directory, **options):
    (directory / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return ImageTableDataModule(str(root), str(directory / "labels.csv"), **options)


def format_csv(table, **options):
    return table.to_csv(index=False, **options)


TABLE_FORMATS = {
    "semicolons": lambda table: format_csv(table, sep=";"),
    "tabs, quoted": lambda table: format_csv(table, sep="\t", quoting=1),
    "byte-order mark, CRLF": lambda table: "\ufeff" + format_csv(table, lineterminator="\r\n"),
    "UTF-16": lambda table: format_csv(table, sep="\t").encode("utf-16"),
    "an unusual image column": lambda table: format_csv(table.rename(columns={"image": "Aufnahme"})),
    "X marks": lambda table: format_csv(
        pd.get_dummies(table, columns=["label"], prefix="", prefix_sep="").replace({True: "X", False: ""})
    ),
    "headers": lambda table: format_csv(table.set_axis([" Image ID ", "DIAGNOSIS", "Patient_Id"], axis=1)),
    "labels": lambda table: format_csv(
        table.assign(label=table["label"].where(table.index % 3 > 0, " " + table["label"].str.lower() + ". "))
    ),
    "empty rows": lambda table: "\n" + format_csv(table).replace("\n", "\n,,\n\n", 5),
    "title": lambda table: "Skin clinic, export of May\nsep=;\n\n" + format_csv(table, sep=";"),
    "extensions": lambda table: format_csv(table.assign(image=table["image"].str.lower() + ".JPG")),
    "Windows paths": lambda table: format_csv(table.assign(image="C:\\Users\\clinic\\" + table["image"] + ".jpg")),
    "row and column order": lambda table: format_csv(table.iloc[::-1, ::-1]),
    "index column": lambda table: table.to_csv(),
    "one-hot, decimal commas": lambda table: format_csv(
        pd.get_dummies(table, columns=["label"], prefix="", prefix_sep="", dtype=float).assign(UNK=0.0, age=50),
        sep=";",
        decimal=",",
    ),
}


@pytest.mark.parametrize("table_format", TABLE_FORMATS)
def test_table_formats_give_same_data(isic, images, tmp_path, table_format):
    expected = load_table(images, format_csv(build_label_table(isic)), tmp_path).table
    assert expected["label"].tolist() == build_label_table(isic)["label"].tolist()
    assert expected.groupby(expected["image"].str[:-1])["split"].nunique().max() == 1
    actual = load_table(images, TABLE_FORMATS[table_format](build_label_table(isic)), tmp_path).table
    pd.testing.assert_frame_equal(actual.drop(columns="label"), expected.drop(columns="label"))


@pytest.fixture
def numbered_images(images, tmp_path):
    """Write 000.jpg to 039.jpg, and return their directory and a table."""
    (tmp_path / "images").mkdir()
    for number, file in enumerate(sorted(images.iterdir())[:40]):
        shutil.copy(file, tmp_path / f"images/{number:03}.jpg")
    return tmp_path / "images", pd.DataFrame({"image": [f"{n:03}" for n in range(40)], "label": ["NA", "None"] * 20})


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_fit_preserves_ids_and_class_names(numbered_images, tmp_path, suffix):
    root, table = numbered_images
    (table.to_csv if suffix == "csv" else table.to_excel)(root / f"labels.{suffix}", index=False)
    run_cli("fit", "--config", TINY, "--data=datamodules.ImageTableDataModule", f"--data.root={root}",
              f"--data.table=labels.{suffix}", f"--trainer.default_root_dir={tmp_path / 'runs'}")  # fmt: skip
    run = find_only_run(tmp_path / "runs")
    written = pd.read_csv(run / "labels.csv", dtype=str, keep_default_na=False)
    assert written[["image", "given_label"]].to_numpy().tolist() == table.to_numpy().tolist()
    assert read_result(run)["data"]["classes"] == ["NA", "None"]


def test_all_invalid_rows_are_listed_with_line_numbers(numbered_images, tmp_path):
    root, table = numbered_images
    table["split"] = "train"
    table.loc[0, "image"] = "gone"
    table.loc[3, "label"] = ""
    table.loc[5, "image"] = "004.jpg"
    table.loc[8, "split"] = "maybe"
    with pytest.raises(InputError) as error:
        load_table(root, "Title\n\n" + format_csv(table), tmp_path).read_rows()
    assert [line.strip().split(" under")[0] for line in str(error.value).splitlines()[1:-1]] == [
        "line 4: no image 'gone'",
        "line 9: '004.jpg' is already on line 8",
        "line 12: the split is 'maybe', not train, val or test",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda table: format_csv(table.assign(diagnosis="x")), "Each of label, diagnosis could be the label column"),
        (
            lambda table: format_csv(table.rename(columns={"label": "verdict"}).assign(note="none")),
            "--data.label_column",
        ),
        (lambda table: format_csv(table.rename(columns={"image": "thing"})), "--data.image_column"),
        (lambda table: format_csv(table).replace("003,None", "003,None, atypical"), "line 5: more cells"),
        (
            lambda table: format_csv(table.assign(note="")).replace("037,None,", '037,None,"5 mm'),
            "line 39: an unclosed quotation mark",
        ),
        (lambda table: format_csv(table).replace("003,None", "003,Nome"), "'Nome' has one image, 003"),
        (lambda table: format_csv(table.assign(label="NV")), "only one class"),
        (
            lambda table: format_csv(table.assign(patient="p", split=["train", "test"] * 20)),
            "two sides of the given split",
        ),
        (
            lambda table: format_csv(table[["image"]].assign(A=1, B=table.index // 39)),
            "line 41: needs one 1, but has it for A and B; --data.multi_label true",
        ),
        (lambda table: format_csv(table).replace("003,None", "003,NA|None"), "configs/multi-label.yaml"),
        (lambda table: "image,label\n", "rows below its header"),
    ],
)
def test_invalid_table_error_names_cause(numbered_images, tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        _ = load_table(numbered_images[0], content(numbered_images[1]), tmp_path).table


def test_name_does_not_match_file_in_other_directory(numbered_images, tmp_path):
    root, table = numbered_images
    for directory, source in (("anna", "000"), ("ben", "001")):
        (root / directory).mkdir()
        (root / f"{source}.jpg").rename(root / directory / "mole.jpg")
    table.loc[:2, "image"] = "anna/mole.jpg", "carl/mole.jpg", "mole"
    with pytest.raises(
        InputError, match=r"\(2\):\n  line 3: no image 'carl/mole.jpg'.*\n  line 4: 'mole' could be any of 2"
    ):
        load_table(root, format_csv(table), tmp_path).read_rows()


def test_identical_files_have_same_split_and_label_conflict_is_reported(numbered_images, tmp_path):
    root, table = numbered_images
    for number in range(0, 20, 2):
        shutil.copy(root / f"{number:03}.jpg", root / f"{number + 1:03}.jpg")
    for seed in range(5):
        data = load_table(root, format_csv(table), tmp_path, split_seed=seed, test_fraction=0.4)
        assert data.table["split"][0:20:2].tolist() == data.table["split"][1:20:2].tolist()
    assert "different labels: 000 (NA), 001 (None)" in format_data(data)


@pytest.mark.parametrize("splits", [[""], ["Train", "Train", "val", "test"]])
def test_class_directories_give_labels_and_splits(images, tmp_path, splits):
    expected = {}
    for number, file in enumerate(sorted(images.iterdir())[:60]):
        label = ["benign", "malignant", "other"][number % 3]
        split = splits[number % len(splits)]
        (tmp_path / split / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / split / label)
        expected[file.stem] = label, split.lower()
    table = ImageFolderDataModule(str(tmp_path)).table
    assert table["label"].tolist() == [label for label, _ in expected.values()]
    assert splits == [""] or table["split"].tolist() == [split for _, split in expected.values()]


def test_true_labels_affect_only_scores(isic, frozen_run, tmp_path):
    pd.read_csv(frozen_run / "labels.csv").to_csv(tmp_path / "labels.csv", index=False)
    table = ["--data=datamodules.ImageTableDataModule", f"--data.table={tmp_path / 'labels.csv'}"]
    run = run_fit(
        isic,
        tmp_path / "runs",
        *FROZEN,
        *table,
        "--data.label_column=given_label",
        "--data.true_label_column=original_label",
    )
    assert_same_run(run, frozen_run)  # the memorisation metrics too
    assert read_result(run)["noise"] == read_result(frozen_run)["noise"] | {"name": "given_label"}
