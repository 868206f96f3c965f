"""File formats and text encodings of a label table."""

import json
from datetime import datetime

import pandas as pd
import pytest
from table_support import TABLE, build_workbook, write_ods

from noisyderm.errors import InputError
from noisyderm.io.files import DataFile
from noisyderm.io.image_lookup import ImageIndex
from noisyderm.tables.parsing import TableFormat
from noisyderm.tables.parts import read_table


@pytest.fixture
def read_cells(tmp_path):
    """Return a function that reads the file ``name``, after writing ``content`` to it if that is given."""
    index = ImageIndex([DataFile(str(tmp_path / f"{name}.jpg")) for name in TABLE["image"]], tmp_path)

    def read_file(content, name="labels.csv", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table([("", DataFile(str(tmp_path / name)))], index, **options)

    return read_file


def encode_table(classes, encoding):
    return TABLE.assign(label=(classes * 60)[:60]).to_csv(index=False).encode(encoding)


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("cp1251", ["меланома", "невус"]),
        ("koi8-r", ["меланома", "невус"]),
        ("cp1253", ["μελάνωμα", "σπίλος"]),
        ("cp932", ["メラノーマ", "ほくろ"]),
        ("cp1252", ["mélanome", "kératose séborrhéique"]),
        ("cp1252", ["MÉLANOME", "BÉNIN"]),
        ("cp1252", ["Nävus", "Melanom"]),
        ("cp1252", ["lesão", "não"]),
        ("cp1252", ["5 µm", "37°"]),
    ],
)
def test_legacy_encoding_is_detected_and_reported(read_cells, encoding, classes):
    table = read_cells(encode_table(classes, encoding))
    table.check_encoding(["label"])
    assert table.cells["label"].unique().tolist() == classes
    assert table.format.encoding == encoding and encoding in table.notes[0]


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("gbk", ["良性", "恶性"]),
        ("euc-jp", ["悪性", "良性"]),
        ("cp1250", ["łagodny", "złośliwy"]),
        ("cp1251", ["МЕЛАНОМА", "НЕВУС"]),
    ],
)
def test_uncertain_encoding_raises_only_for_non_ascii_columns(read_cells, encoding, classes):
    content = encode_table(classes, encoding)
    table = read_cells(content)
    table.check_encoding(["image"])
    with pytest.raises(InputError, match=f"--data.encoding \\w+, which gives '{classes[0]}"):
        table.check_encoding(["label"])
    assert read_cells(content, encoding=encoding).cells["label"].unique().tolist() == classes


def test_utf8_with_invalid_byte_is_not_read_as_cp1252(read_cells):
    content = encode_table(["mélanome", "bénin"], "utf-8").replace(b"im59", b"im59\xe9")
    with pytest.raises(InputError, match=r"--data\.encoding"):
        read_cells(content).check_encoding(["label"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "gbk"])
def test_stored_encoding_yields_to_unicode(read_cells, encoding):
    table = read_cells(encode_table(["良性", "恶性"], encoding), stored_format=TableFormat(encoding="gbk"))
    assert table.cells["label"].unique().tolist() == ["良性", "恶性"]
    assert table.format.encoding == encoding and not table.notes


@pytest.mark.parametrize(("encoding", "message"), [("latin-99", "expected a name"), ("utf-8", "is not utf-8 text")])
def test_wrong_encoding_option_raises_input_error(read_cells, encoding, message):
    with pytest.raises(InputError, match=message):
        read_cells(encode_table(["невус"], "cp1251"), encoding=encoding)


def test_format_records_separator_and_missing_header(read_cells):
    table = read_cells(TABLE.to_csv(index=False, header=False, sep=";"))
    assert table.format == TableFormat(separator=";", has_header=False)


@pytest.mark.parametrize("kind", ["parquet", "json", "jsonl"])
def test_records_keep_integers_and_lists(read_cells, kind):
    records = [
        {"scan": "im00", "label": 1, "patient": 2**60 + 1, "tags": ["névus", "b"]},
        {"scan": "im01", "label": None, "patient": None, "tags": []},
    ]
    contents = {
        "parquet": pd.DataFrame(records, index=[5, 3], dtype=object).to_parquet(),
        "json": json.dumps(records, indent=1),
        "jsonl": "".join(json.dumps(record) + "\n" for record in records),
    }
    table = read_cells(contents[kind], f"labels.{kind}")
    expected = [["im00", "1", str(2**60 + 1), '["névus", "b"]'], ["im01", "", "", "[]"]]
    assert table.cells.to_numpy().tolist() == expected
    assert (table.format.kind, table.image_column, table.cells.index.tolist()) == (kind, "scan", [1, 2])


def test_ods_is_read_unless_rows_are_merged(read_cells, tmp_path):
    rows = [["image", "label"], ["im00", 1], ["im01", 0]]
    write_ods(rows, tmp_path / "labels.ods", "s")
    table = read_cells(None, "labels.ods")
    assert table.cells["label"].to_dict() == {2: "1", 3: "0"} and table.format == TableFormat("ods", sheet="s")
    write_ods(rows, tmp_path / "labels.ods", "s", {"im00": 'table:number-rows-spanned="2"'})
    with pytest.raises(InputError, match="merged across rows"):
        read_cells(None, "labels.ods")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels.parquet", "image,label", "damaged Parquet"),
        ("labels.ods", "image,label", "not an OpenDocument"),
        ("labels.json", '{"images": [], "annotations": []}', "not a list of records"),
        ("labels.jsonl", '{"image": "im00"}\n{"image"', "JSON Lines"),
        ("labels.csv", "image,label\n", "no rows"),
    ],
)
def test_invalid_file_names_its_format(read_cells, name, content, message):
    with pytest.raises(InputError, match=message):
        read_cells(content, name)


def test_xlsx_dates_are_read_as_displayed(read_cells, tmp_path):
    expected = {"mm-dd-yy": "2024-03-01", r"dd\.mm\.yyyy": "01.03.2024", "[$-409]d-mmm;@": "1-Mar", "m/d/yy": "3/1/24"}
    workbook = build_workbook(s=TABLE[:4].assign(visit=datetime(2024, 3, 1)))
    for cell, number_format in zip(workbook["s"]["C"][1:], expected, strict=True):
        cell.number_format = number_format
    workbook.save(tmp_path / "labels.xlsx")
    assert read_cells(None, "labels.xlsx").cells["visit"].tolist() == list(expected.values())


def test_line_numbers_and_short_rows_continue_across_batches(read_cells):
    content = 'image,label,note\nim00,a,"two\nlines"\n\n' + "im01,b\n" * 20_000
    cells = read_cells(content).cells
    assert cells.index[[0, 1, -1]].tolist() == [2, 5, 20_004] and cells["note"].iloc[-1] == ""
    with pytest.raises(InputError, match="line 20005: more cells"):
        read_cells(content + "im02,c,d,e\n")
