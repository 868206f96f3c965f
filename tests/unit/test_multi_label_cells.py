"""Blank rows, uncertain labels and list-valued cells in multi-label tables."""

import json

import numpy as np
import pandas as pd
import pytest
from table_support import INDICES, TABLE, load_table, write_images

from datamodules import InputError, MissingLabels
from datamodules.split_table import SplitTable
from noisyderm.labels import UNLABELLED, MultiLabelEncoder, SingleLabelEncoder

CLASSES = ["dots", "streaks", "veil"]
MULTI_HOT = (INDICES[:, None] >> np.arange(3)) & 1
LABELS = pd.Series(MultiLabelEncoder().decode(MULTI_HOT, CLASSES))
INDICATORS = pd.DataFrame(MULTI_HOT, columns=CLASSES).astype(str)
IS_BLANK = pd.Series(INDICES % 5 == 1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), TABLE["image"] + ".png")


def load_labels(root, columns, **options):
    return load_table(root, TABLE[["image"]].assign(**columns), multi_label=True, **options)


def test_encoder_distinguishes_unlabelled_from_no_class():
    labels = ["dots|veil", "", UNLABELLED]
    encoder = MultiLabelEncoder()
    codes = encoder.encode(pd.Series(labels, [7, 7, 3]), CLASSES)
    assert codes.tolist() == [[1, 0, 1], [0, 0, 0], [-1, -1, -1]]
    assert encoder.decode(codes, CLASSES) == labels
    assert encoder.find_classes(pd.Series(labels)) == ["dots", "veil"]


@pytest.mark.parametrize("columns", [INDICATORS, LABELS.replace("", "|").to_frame("label")])
def test_blank_row_is_unlabelled_if_negatives_are_explicit(root, columns):
    columns = columns.mask(IS_BLANK, "", axis=0)
    data = load_labels(root, columns)
    assert data.table["label"].tolist() == LABELS.mask(IS_BLANK, UNLABELLED).tolist()
    assert data.classes == CLASSES
    assert sum(len(data.part(split)) for split in ("train", "val", "test")) == 48
    assert "Blank rows, read as unlabelled: 12." in " ".join(data.notes)
    negative = load_labels(root, columns, blank_rows="negative")
    assert negative.table["label"].tolist() == LABELS.mask(IS_BLANK, "").tolist()


@pytest.mark.parametrize(
    "columns",
    [INDICATORS.replace({"0": "", "1": "X"}), LABELS.to_frame("label"), LABELS.replace("", "-").to_frame("label")],
)
def test_ambiguous_blank_row_requires_option(root, columns):
    with pytest.raises(InputError, match=r"8 of 60 rows .* --data.blank_rows negative"):
        load_labels(root, columns)
    assert load_labels(root, columns, blank_rows="negative").table["label"].tolist() == LABELS.tolist()
    actual = load_labels(root, columns, blank_rows="unlabelled").table["label"]
    assert actual.tolist() == LABELS.replace("", UNLABELLED).tolist()


def test_placeholder_is_unlabelled_even_if_blank_rows_are_negative(root):
    data = load_labels(root, {"label": LABELS.mask(IS_BLANK, "unknown")}, blank_rows="negative")
    assert data.table["label"].tolist() == LABELS.mask(IS_BLANK, UNLABELLED).tolist()


@pytest.mark.parametrize(("option", "expected"), [("negative", 0), ("positive", 1), ("unknown", -1)])
def test_uncertain_labels_option_maps_minus_one(root, option, expected):
    is_uncertain = INDICES % 7 == 3
    columns = INDICATORS.assign(streaks=INDICATORS["streaks"].mask(is_uncertain, "-1.0"))
    columns["veil"] = columns["veil"].replace("0", "")
    data = load_labels(root, columns, uncertain_labels=option)
    codes = MULTI_HOT.copy()
    codes[is_uncertain, slice(None) if option == "unknown" else 1] = expected
    assert np.array_equal(np.stack(data.table["given"]), codes)
    assert "Blank cells beside filled ones, read as 0: 32." in data.notes


def test_one_error_names_both_missing_options(root):
    columns = INDICATORS.replace("0", "")
    columns.loc[1, "veil"] = "-1"
    with pytest.raises(InputError, match=r"(?s)veil hold -1.*--data.uncertain_labels.*--data.blank_rows"):
        load_labels(root, columns, skip_unusable=True)


@pytest.mark.parametrize(
    "format_list", [json.dumps, repr, lambda names: names[0] if len(names) == 1 else json.dumps({"choices": names})]
)
def test_list_valued_cells_give_their_classes(root, format_list):
    cells = LABELS.map(lambda label: format_list(label.split("|") if label else []))
    assert load_labels(root, {"label": cells}).table["label"].tolist() == LABELS.tolist()


@pytest.mark.parametrize("separator", [" ", ";"])
def test_other_separator_requires_option(root, separator):
    cells = LABELS.str.replace("|", separator).mask(IS_BLANK, "not labelled")
    with pytest.raises(InputError, match=f'--data.label_separator "{separator}"'):
        load_labels(root, {"label": cells}, blank_rows="negative")
    data = load_labels(root, {"label": cells}, blank_rows="negative", label_separator=separator)
    assert data.table["label"].tolist() == LABELS.mask(IS_BLANK, UNLABELLED).tolist()


def test_noise_and_true_labels_leave_unlabelled_rows_unlabelled(root):
    columns = INDICATORS.mask(IS_BLANK, "", axis=0).join(INDICATORS.add_prefix("true_"))
    options = {"label_column": CLASSES, "true_label_column": [f"true_{name}" for name in CLASSES]}
    table = load_labels(root, columns, noise=MissingLabels(0.5), **options).table
    assert np.array_equal(np.stack(table["original"]), MULTI_HOT)
    assert table["labelled"].equals(~IS_BLANK | (table["split"] == "test"))
    assert (np.stack(table["given"][~table["labelled"]]) == -1).all()


@pytest.mark.parametrize(
    ("cells", "message"),
    [(LABELS.replace("", "-1"), "--data.blank_labels"), (["1.0", "0.0", "-1.0"] * 20, "list of class columns")],
)
def test_minus_one_in_list_column_is_not_a_class(root, cells, message):
    with pytest.raises(InputError, match=message):
        load_labels(root, {"label": cells})


@pytest.mark.parametrize("encoder", [SingleLabelEncoder(), MultiLabelEncoder()])
def test_unlabelled_test_set_is_not_replaced(encoder):
    is_test = INDICES >= 48
    labels = TABLE["label"].mask(is_test, encoder.missing_label)
    rows = TABLE.assign(label=labels, group=TABLE["image"], split=np.where(is_test, "test", ""))
    with pytest.raises(InputError, match="None of the 12 images of the given test set"):
        SplitTable.from_rows(rows, encoder.find_classes(labels), encoder, {"test": 0.2, "val": 0.1}, 0)
