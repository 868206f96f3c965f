"""The roles of columns and the meaning of label cells, decided from their content."""

import numpy as np
import pandas as pd
import pytest
from table_support import INDICES, TABLE, load_table, write_images

from datamodules import ImageFolderDataModule, InputError
from noisyderm.tables.normalization import is_placeholder, parse_list
from noisyderm.tables.schema import TableOptions, TableSchema, resolve_schema

SPLITS = np.repeat(["train", "test"], [45, 15])
IS_TEST = SPLITS == "test"
RATERS = ["ann", "bo"]
RATED = TABLE[["image"]].assign(ann=TABLE["label"], bo=TABLE["label"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), TABLE["image"] + ".jpg")


def resolve_table(table):
    return resolve_schema(table.astype(str), "image", TableOptions())


def test_schema_lists_ignored_columns_and_survives_json(root):
    data = load_table(root, TABLE.assign(sex=["m", "f"] * 30))
    schema = data.label_table.schema
    assert "Ignored columns: sex." in data.notes
    assert TableSchema.model_validate_json(schema.model_dump_json()) == schema


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.rename(columns={"label": "Ergebnis"}).assign(category=["photo", "scan"] * 30), "category, Ergebnis"),
        (TABLE.rename(columns={"label": "final_diagnosis"}).assign(target=INDICES % 2), "--data.label_column"),
        (TABLE.assign(split=SPLITS, phase=SPLITS[::-1]), "split, phase could be the split"),
        (TABLE.assign(set=INDICES % 2), '--data.split_column ""'),
        (TABLE.assign(partie=np.where(IS_TEST, "test", "eğitim")), '--data.split_column ""'),
        (TABLE.assign(zbiór=np.where(IS_TEST, "testowy", "uczący")), '--data.split_column ""'),
        (TABLE.assign(part=np.where(IS_TEST, "TE", "TR")), '--data.split_column ""'),
        (TABLE.assign(group=["treated", "control"] * 30), "--data.group_column"),
        (TABLE.assign(is_valid=IS_TEST), '--data.split_column ""'),
    ],
)
def test_ambiguous_role_names_option(table, message):
    with pytest.raises(InputError, match=message):
        resolve_table(table)


@pytest.mark.parametrize(
    ("table", "role", "expected"),
    [
        (TABLE.rename(columns={"label": "class"}).assign(sex=["m", "f"] * 30, age=INDICES % 9), "label", ["class"]),
        (TABLE.rename(columns={"label": "name"}).assign(target=INDICES % 3), "label", ["target"]),
        (TABLE[["image"]].assign(category=["train", "bus"] * 30), "split", []),
        (TABLE.rename(columns={"label": "Stufe"}), "label", ["Stufe"]),
        (TABLE.assign(set=INDICES % 7), "split", []),
        (TABLE.assign(set=INDICES % 2, phase=SPLITS), "split", ["phase"]),
        (TABLE.assign(category=SPLITS), "split", ["category"]),
        (TABLE.assign(usage=np.where(IS_TEST, "test", "")), "split", ["usage"]),
        (TABLE.assign(group=["malignant", "benign", "malignant"] * 20), "group", []),
        (TABLE.assign(group=INDICES // 3), "group", ["group"]),
    ],
)
def test_content_decides_role(table, role, expected):
    assert resolve_table(table).to_roles()[role] == expected


def test_placeholders_are_recognised_by_shape():
    missing = ["#NV", "#WERT!", "#¡DIV/0!", "#Н/Д", "#¿NOMBRE?", "#N/A", "####", "Err:502", "Fehler:511", "<NA>"]
    missing += ["no_label", "No-Label", "_unlabeled", "(blank)", "k.A.", "unbekannt", ".", "--", "n.a."]
    classes = ["", "#1", "#melanoma", "NV", "NA", "None", "no finding", "o.B.", "C43:1", "-1", "label"]
    cells = pd.Series(missing + classes)
    assert cells[is_placeholder(cells)].tolist() == missing


def test_no_label_directory_is_unlabelled(tmp_path):
    write_images(tmp_path, TABLE["label"].replace("bcc", "no_label") + "/" + TABLE["image"] + ".jpg")
    assert ImageFolderDataModule(str(tmp_path), join_copies=False).classes == ["mel", "nv"]


@pytest.mark.parametrize("code", [-1, -999, 9, 99, 255])
def test_missing_value_code_needs_option(root, code):
    table = TABLE.assign(label=[0.0, 1.0, code] * 20)
    with pytest.raises(InputError, match=rf'blank_labels "\[{code}\]".*keep_labels'):
        load_table(root, table)
    assert len(load_table(root, table, blank_labels=[code]).classes) == 2
    assert len(load_table(root, table, keep_labels=[code]).classes) == 3


@pytest.mark.parametrize("classes", [[-1, 1], [0, 255], list(range(10))])
def test_class_numbers_need_no_option(root, classes):
    assert load_table(root, TABLE.assign(label=np.resize(classes, 60))).classes == list(map(str, classes))


@pytest.mark.parametrize(
    "text",
    ['{"choices": ["a", "b c"]}', "['a', 'b c']", "['a' 'b c']", "[a, b c]", '[{"x": 1, "labels": ["a", "b c", "a"]}]'],
)
def test_list_syntaxes_give_same_names(text):
    assert parse_list(text) == ["a", "b c"]


def test_list_cell_gives_its_only_class(root):
    labels = ['{"choices": ["mel"]}', "['nv']", "bcc"] * 20
    assert load_table(root, TABLE.assign(label=labels)).table["label"].tolist() == TABLE["label"].tolist()


@pytest.mark.parametrize("text", ['["mel", "nv"]', "mel; nv"])
def test_cell_with_several_classes_names_multi_label(root, text):
    with pytest.raises(InputError, match=r"--data\.multi_label"):
        load_table(root, TABLE.replace({"bcc": text}))


@pytest.mark.parametrize(("header", "template"), [("study", "s{}"), ("path", "D:\\export\\s{}\\")])
def test_directory_row_labels_its_images_as_group(tmp_path, header, template):
    write_images(tmp_path, [f"s{n // 3}/view/{n % 3}.jpg" for n in INDICES])
    table = pd.DataFrame({header: map(template.format, range(20)), "label": ["a", "b"] * 10})
    actual = load_table(tmp_path, table).table
    numbers = actual["image"].str.extract(r"s(\d+)")[0].astype(int)
    assert actual["label"].tolist() == ["ab"[number % 2] for number in numbers]
    assert actual["group"].value_counts().tolist() == [3] * 20
    table.loc[20] = ["s0/view", "b"]
    with pytest.raises(InputError, match="contain one another"):
        load_table(tmp_path, table)


@pytest.mark.parametrize("layout", ["two tables", "one table", "rated test rows", "a row for each rating"])
def test_consensus_labels_are_test_set(root, layout):
    options = {"rater_columns": RATERS}
    table = RATED[~IS_TEST]
    if layout in ("one table", "rated test rows"):
        table = RATED.assign(Konsens=TABLE["label"].where(IS_TEST, ""), split=SPLITS)
        table.loc[IS_TEST, RATERS] = "" if layout == "one table" else "nv"
    else:
        if layout == "a row for each rating":
            table = table.melt("image", var_name="reader", value_name="label")
            options = {"rater_id_column": "reader"}
        TABLE[IS_TEST].to_csv(root / "test.csv", index=False)
        options["test_table"] = "test.csv"
    actual = load_table(root, table, **options).table
    assert actual["label"].tolist() == TABLE["label"].tolist()
    assert (actual["split"] == "test").tolist() == IS_TEST.tolist()


def test_unlabelled_test_set_is_not_replaced(root):
    table = TABLE.assign(label=TABLE["label"].mask(IS_TEST, ""), split=SPLITS)
    with pytest.raises(InputError, match=r'None of the 15 test rows.*--data\.split_column ""'):
        load_table(root, table)
    assert len(load_table(root, table, split_column="").table) == 60
