"""Label tables and directories, as clinics and published data sets have them."""

import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_support import INDICES, ONE_HOT, TABLE, build_workbook, load_table, write_images

from datamodules import ImageFolderDataModule, InputError
from noisyderm.splits import complete_split
from noisyderm.tables.groups_and_splits import read_groups
from noisyderm.tables.ratings import get_majority_label
from noisyderm.tables.schema import TableOptions, resolve_schema


@pytest.fixture
def root(tmp_path):
    return write_images(tmp_path / "images", TABLE["image"] + ".jpg")


def build_workbook_with_hidden_sheet():
    workbook = build_workbook(old=TABLE.assign(label="nv"), labels=TABLE)
    workbook["old"].sheet_state = "hidden"
    workbook.active = 1
    return workbook


TABLE_FORMATS = {
    "no header": lambda: TABLE.to_csv(index=False, header=False),
    "no header, the label first": lambda: TABLE.iloc[:, ::-1].to_csv(index=False, header=False, sep=";"),
    "path, space, label": lambda: TABLE.assign(image="images/" + TABLE["image"] + ".jpg").to_csv(
        index=False, header=False, sep=" "
    ),
    "spaces, with a header": lambda: TABLE.to_csv(index=False, sep=" "),
    "R's write.table": lambda: TABLE.to_csv(index=False, sep=" ", quoting=1),
    "a digit in the header": lambda: TABLE.rename(columns={"image": "md5hash"}),
    "a choice of another kind": lambda: TABLE.assign(choice=INDICES % 2),
    "yes and no": lambda: ONE_HOT.replace({1: "Yes", 0: "no"}),
    "Label Studio's uploads": lambda: TABLE.assign(image="/data/upload/7/0a1b2c3d-" + TABLE["image"] + ".jpg"),
    "Label Studio's local files": lambda: TABLE.assign(
        image="/data/local-files/?d=my%20set/" + TABLE["image"] + ".jpg"
    ),
    "signed addresses": lambda: TABLE.assign(image="s3://bucket/" + TABLE["image"] + ".jpg?expires=1"),
    "a data dictionary": lambda: build_workbook(
        legend=pd.DataFrame({"column": ["image", "label"], "meaning": ["name", "dx"]}), data=TABLE
    ),
    "a hidden sheet": build_workbook_with_hidden_sheet,
}


@pytest.mark.parametrize("table_format", TABLE_FORMATS)
def test_table_formats_give_same_labels(root, table_format):
    assert (
        load_table(root, TABLE_FORMATS[table_format]()).table[["image", "label"]].to_numpy().tolist()
        == TABLE.to_numpy().tolist()
    )


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_excel_encodings_preserve_accents(root, encoding):
    content = TABLE.replace({"nv": "nævus – bénin"}).to_csv(index=False).encode(encoding)
    assert load_table(root, content).classes == ["bcc", "mel", "nævus – bénin"]


def test_merged_cell_fills_its_rows(root):
    workbook = build_workbook(s=TABLE.assign(patient=INDICES // 6, split=np.where(INDICES < 42, "train", "test")))
    for cells in ["D2:D43", "D44:D61", *(f"C{top}:C{top + 5}" for top in range(2, 62, 6))]:
        workbook["s"].merge_cells(cells)
    table = load_table(root, workbook).table
    assert table["group"].tolist() == [str(n // 6) for n in INDICES] and (table["split"] == "test").sum() == 18


def load_corrupt_number(root):
    build_workbook(s=TABLE.assign(age=12345)).save(root / "valid.xlsx")
    with zipfile.ZipFile(root / "valid.xlsx") as valid, zipfile.ZipFile(root / "labels.xlsx", "w") as corrupt:
        for member in valid.namelist():
            corrupt.writestr(member, valid.read(member).replace(b"<v>12345<", b"<v>text<"))
    return load_table(root, None, "labels.xlsx")


def load_other_zip_format(root):
    with zipfile.ZipFile(root / "labels.xlsx", "w") as archive:
        archive.writestr("mimetype", "another program's")
    return load_table(root, None, "labels.xlsx")


def load_unsupported_images(root):
    (root / "im00.jpg").rename(root / "im00.AVIF")
    (root / "im01.jpg").rename(root / "im01.nii")
    return load_table(root, TABLE)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (
            lambda root: load_table(root, build_workbook(s=TABLE.assign(patient="=ROW()"))),
            "patient holds 60 formulas without a value",
        ),
        (lambda root: load_table(root, build_workbook(a=TABLE, b=TABLE)), "--data.sheet"),
        (load_corrupt_number, "is damaged"),
        (lambda root: load_table(root, TABLE.assign(image="gone")), "line 2: no image"),
        (load_other_zip_format, "not an Excel workbook"),
        (load_unsupported_images, "(?s)im00.AVIF exists, but AVIF is not supported.*NIfTI is not supported"),
        (
            lambda root: load_table(
                root, TABLE.rename(columns={"label": "finding"}).assign(m=INDICES % 2, f=1 - INDICES % 2)
            ),
            "(?s)Cannot determine the label column.*finding: mel, nv, bcc",
        ),
        (
            lambda root: load_table(root, TABLE.assign(site="arm").to_csv(index=False, header=False)),
            "(?s)Cannot determine the label column.*B: mel",
        ),
        (lambda root: load_table(root, ONE_HOT.drop(columns="nv")), "--data.rest_class"),
        (lambda root: load_table(root, TABLE.assign(split=["train", *[""] * 39, "test", *[""] * 19])), "same as above"),
        (lambda root: load_table(root, TABLE.assign(split=[*["train"] * 40, "test", *[""] * 19])), "same as above"),
        (lambda root: load_table(root, TABLE.assign(patient=np.where(INDICES % 6, "", INDICES))), "same as above"),
        (
            lambda root: load_table(root, TABLE.assign(group=INDICES % 5, patient=INDICES // 6)),
            "most images in one group",
        ),
        (
            lambda root: load_table(root, ONE_HOT.replace({0: "", 1: "X"}).replace({"bcc": {"X": "*"}})),
            "Cannot determine the label column",
        ),
        (lambda root: load_table(root, TABLE.assign(patient="one")), "--data.group_column"),
        (
            lambda root: load_table(root, "gone.jpg,mel\n" + TABLE.to_csv(index=False, header=False)),
            "line 1: no image 'gone.jpg'",
        ),
    ],
)
def test_ambiguous_or_invalid_table_raises_input_error(root, read, message):
    with pytest.raises(InputError, match=message):
        read(root)


def test_numeric_labels_are_normalized_and_sorted(root):
    assert load_table(root, TABLE.assign(label=["10", "2.0", "2", "10.0", "1.1", "1.10"] * 10)).classes == [
        "1.1",
        "1.10",
        "2",
        "10",
    ]


def test_placeholder_is_unlabelled_unless_kept(root):
    table = TABLE.assign(label=["mel", "nv", "Unknown", "#N/A", "?", "unsure"] * 10)
    data = load_table(root, table, blank_labels=["unsure"])
    assert data.classes == ["mel", "nv"] and "'#N/A' (10)" in "".join(data.notes)
    assert load_table(root, table, keep_labels=["unknown"]).classes == ["mel", "nv", "Unknown", "unsure"]


def test_unmarked_rows_get_rest_class(root):
    two_columns = ONE_HOT.drop(columns="nv")
    assert load_table(root, two_columns, rest_class="nv").table["label"].tolist() == TABLE["label"].tolist()
    isic_2017 = two_columns.rename(columns={"mel": "melanoma", "bcc": "seborrheic_keratosis"})
    assert load_table(root, isic_2017).table["label"][:3].tolist() == ["melanoma", "nevus", "seborrheic_keratosis"]


@given(st.lists(st.tuples(*[st.sampled_from(["", "1", "2", "3", "4"])] * 2), min_size=1))
def test_rows_with_common_id_have_same_group(ids):
    cells = pd.DataFrame(ids, columns=["patient", "lesion"])
    groups = read_groups(cells, is_explicit=True, notes=[])
    for name in cells:
        assert (groups[cells[name] != ""].groupby(cells[name]).nunique() == 1).all()


def test_patient_id_ignores_leading_zeros(root):
    ids = [f"{n // 6:0{1 + 2 * (n % 2)}}" for n in INDICES]
    assert load_table(root, TABLE.assign(patient=ids)).table["group"].nunique() == 10


def test_per_patient_lesion_numbers_merge_no_groups(root):
    assert load_table(root, TABLE.assign(patient=INDICES // 2, lesion=INDICES % 2)).table["group"].nunique() == 30


@given(st.integers(2, 12), st.integers(3, 8), st.integers(1, 4), st.integers(0, 99))
def test_split_succeeds_with_few_groups_per_class(classes, groups, size, seed):
    group = np.arange(classes * groups).repeat(size)
    table = pd.DataFrame({"label": group % classes, "group": group, "split": ""})
    split = complete_split(table, table["label"], {"test": 0.15, "val": 0.1}, seed)
    assert set(split) == {"train", "val", "test"} and table["label"][split == "train"].nunique() == classes
    assert (split.groupby(group).nunique() == 1).all()


@pytest.mark.parametrize("prefix", ["", "C:\\export\\"])
@pytest.mark.parametrize("missing", ["visit0", "visit9"])
def test_missing_image_does_not_match_same_name_in_other_directory(tmp_path, prefix, missing):
    names = [f"visit{n % 2}/IMG_{n}.jpg" for n in INDICES]
    write_images(tmp_path, ["IMG_0.jpg", *names[1:]])
    with pytest.raises(InputError, match=r"\(1\):\n  line 2: no image"):
        load_table(tmp_path, TABLE.assign(image=[prefix + name for name in [f"{missing}/IMG_0.jpg", *names[1:]]]))


SPLITS = np.repeat(["train", "valid", "test"], [42, 6, 12])


@pytest.mark.parametrize("split_source", ["an unusual column", "directories", "sheets with other headers"])
def test_given_split_is_preserved(tmp_path, split_source):
    write_images(tmp_path, (SPLITS + "_v2/" if split_source == "directories" else "") + TABLE["image"] + ".jpg")
    sheets = {
        split: part.rename(columns={"image": f"{split} scan"} if split != "test" else {})
        for split, part in TABLE.groupby(SPLITS)
    }
    content = {"an unusual column": TABLE.assign(phase=SPLITS), "directories": TABLE}.get(
        split_source, build_workbook(**sheets)
    )
    assert load_table(tmp_path, content).table["split"].replace("val", "valid").tolist() == SPLITS.tolist()


def test_split_tables_group_augmented_copies(tmp_path):
    names = [f"p{n // 3}_jpg.rf.{n:032x}.jpg" for n in INDICES]
    write_images(tmp_path, [f"{split}/{name}" for split, name in zip(SPLITS, names, strict=True)])
    for split, part in ONE_HOT.assign(image=names).groupby(SPLITS):
        part.to_csv(tmp_path / split / "_classes.csv", index=False)
    table = load_table(tmp_path, None, "train/_classes.csv").table
    assert (
        table["split"].value_counts().to_dict() == {"train": 42, "test": 12, "val": 6}
        and table["group"].nunique() == 20
    )


def test_split_table_names_resolve_in_split_directory(tmp_path):
    table = TABLE.assign(image=[f"{n % 42}.jpg" for n in INDICES])
    write_images(tmp_path, np.where(INDICES < 42, "train/", "test/") + table["image"])
    table[42:].rename(columns=str.upper).to_csv(tmp_path / "test.csv", index=False)
    in_files = load_table(tmp_path, table[:42], "train.csv", test_table="test.csv").table
    in_sheets = load_table(tmp_path, build_workbook(Training=table[:42], Test=table[42:])).table
    pd.testing.assert_frame_equal(in_files, in_sheets)
    assert (in_files["image"].str.startswith("test/") == (in_files["split"] == "test")).all()
    table[42:].assign(image="gone").to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(InputError, match=r"line 2 of test\.csv: no image"):
        load_table(tmp_path, None, "train.csv", test_table="test.csv")


@pytest.mark.parametrize(
    "layout",
    ["{split}_set/{label}", "data/seg_{split}/seg_{split}/{label}", "{label}/{split}ing", "ISIC_{split}_v2/{label}"],
)
def test_split_directories_are_not_classes(tmp_path, layout):
    splits = np.where(INDICES < 42, "train", "test")
    write_images(
        tmp_path,
        [f"{layout.format(split=splits[n], label=label)}/{image}.jpg" for n, image, label in TABLE.itertuples()],
    )
    table = ImageFolderDataModule(str(tmp_path), join_copies=False).table
    assert (
        table["label"].tolist() == TABLE["label"].tolist() and ((table["split"] == "test") == (splits == "test")).all()
    )


def test_ambiguous_class_level_raises_input_error(tmp_path):
    write_images(tmp_path, [f"site{n % 2}/{label}/{image}.jpg" for n, image, label in TABLE.itertuples()])
    with pytest.raises(InputError, match="class_level 1 or 2"):
        ImageFolderDataModule(str(tmp_path)).read_rows()
    assert ImageFolderDataModule(str(tmp_path), class_level=2, join_copies=False).classes == ["mel", "nv", "bcc"]


def test_class_count_over_limit_raises_input_error(root, monkeypatch):
    monkeypatch.setattr("noisyderm.labels.MAX_CLASSES", 50)
    with pytest.raises(InputError, match="60 classes"):
        load_table(root, TABLE, label_column="image")


def test_schema_roles_have_keys_of_source_json():
    cells = pd.DataFrame({"Scan": ["a", "b"], "DX": "nv", "lesion_id": "1", "Patient": "1", "phase": ["train", "test"]})
    schema = resolve_schema(cells, "Scan", TableOptions())
    absent = ["true label", "raters", "rater", "verified"]
    absent += ["review_decision", "label_before_review", "reviewed_label", "held_out_at_review"]
    expected = {"image": ["Scan"], "label": ["DX"], "group": ["Patient", "lesion_id"], "split": ["phase"]}
    assert schema.to_roles() == expected | {role: [] for role in absent}


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=6))
def test_majority_vote_breaks_ties_by_earliest_rating(labels):
    assert get_majority_label(tuple(enumerate(labels))) == max(labels, key=labels.count)


def test_repeated_group_column_is_resolved_once():
    cells = pd.DataFrame({"image": ["a", "b"], "label": ["x", "y"], "patient": ["1", "2"]})
    schema = resolve_schema(cells, "image", TableOptions(group=["patient", "Patient"]))
    assert schema.groups == ["patient"]
