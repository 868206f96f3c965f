"""The candidate ways to split a file into rows of cells."""

import csv
import io
import json
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from noisyderm.errors import InputError
from noisyderm.io.files import DataFile
from noisyderm.io.spreadsheets import MAX_CELLS, Rows, check_table_size, format_value, unescape_formula
from noisyderm.io.text_encoding import EncodingGuess, detect_encoding

SEPARATORS = ",;\t|"
LAST_SPACE = "/last space"  # the separator of unquoted lines such as "my path label"


@dataclass(frozen=True)
class TableFormat:
    """How a table is stored in its file."""

    kind: str = "text"  # or xlsx, ods, parquet, json, jsonl
    encoding: str = "utf-8"  # a Python codec; utf-8-sig if the file has a byte-order mark
    separator: str = ","  # one of ``SEPARATORS``, " ", or ``LAST_SPACE``
    has_header: bool = True
    sheet: str | None = None  # ``None`` also if each split has a worksheet


class ParsedFile(NamedTuple):
    kind: str
    encoding_guess: EncodingGuess
    candidates: dict[str, Rows]  # the non-empty rows of each worksheet, or under each separator


def _normalize_rows(rows: Rows) -> Rows:
    for line, cells in rows:
        text = "\n".join(cells)
        if "'" in text or not unicodedata.is_normalized("NFC", text):  # rare, and slow
            cells = [unescape_formula(unicodedata.normalize("NFC", cell).strip()) for cell in cells]
        if text.strip():
            yield line, list(map(str.strip, cells))


def _split_text(file: DataFile, encoding: str, separator: str) -> Rows:
    source = io.BytesIO(file.read()) if file.member else open(file.path, "rb")  # noqa: SIM115
    with io.TextIOWrapper(source, encoding, newline="") as stream:
        if separator == LAST_SPACE:
            yield from enumerate((text.strip().rsplit(" ", 1) for text in stream), start=1)
            return
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
        line = 1
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1


def _read_json(text: str, name: str, kind: str) -> Rows:
    try:
        records = (
            json.loads(text) if kind == "json" else [json.loads(line.strip() or "{}") for line in text.split("\n")]
        )
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is neither a JSON list of records nor JSON Lines: {error}") from error
    if not all(isinstance(record, dict) for record in records) or sum(map(bool, records)) < 2:
        raise InputError(f"{name} is JSON, but not a list of records, one for each image; save the table as CSV")
    yield 0, (header := list(dict.fromkeys(key for record in records for key in record)))
    yield from enumerate(([format_value(record.get(key)) for key in header] for record in records), start=1)


def _read_parquet(content: bytes, name: str) -> Rows:
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(io.BytesIO(content))
        yield 0, (header := [key for key in file.schema_arrow.names if not key.startswith("__index_level_")])
        records = (record for batch in file.iter_batches(10_000, columns=header) for record in batch.to_pylist())
        yield from enumerate((list(map(format_value, record.values())) for record in records), start=1)
    except (ArrowException, OSError) as error:
        raise InputError(f"{name} is a damaged Parquet file: {error}") from error


def parse_file(file: DataFile, sheet_name: str | None, encoding: str | None, stored_encoding: str | None) -> ParsedFile:
    if not file.member:
        check_table_size(str(file), Path(file.path).stat().st_size)
    suffix = Path(file.name).suffix.lower()
    if suffix in (".xls", ".xlsb", ".numbers"):
        raise InputError(f"{file} has an unsupported format; save the table as .xlsx or as CSV")
    content = file.read()
    guess = EncodingGuess("utf-8")
    if suffix in (".xlsx", ".xlsm", ".ods"):
        from noisyderm.tables.workbooks import read_ods, read_xlsx  # openpyxl is slow to import

        kind = "ods" if suffix == ".ods" else "xlsx"
        candidates = (read_ods if kind == "ods" else read_xlsx)(content, str(file), sheet_name)
    elif suffix == ".parquet" or content[:4] == content[-4:] == b"PAR1":
        kind = "parquet"
        candidates = {"": _read_parquet(content, str(file))}
    else:
        guess = detect_encoding(content, file.name, encoding, stored_encoding)
        if match := re.match(r'\s*(\[\s*[\[{"]|{\s*")', content[:1000].decode(guess.encoding, "ignore")):
            kind = "json" if match[1].startswith("[") else "jsonl"
            candidates = {"": _read_json(content.decode(guess.encoding), str(file), kind)}
        elif (cell_count := max(map(content.count, SEPARATORS.encode()))) > MAX_CELLS:
            raise InputError(f"{file} holds over {cell_count:,} cells; the limit is {MAX_CELLS:,}")
        else:
            kind = "text"
            candidates = {key: _split_text(file, guess.encoding, key) for key in (*SEPARATORS, LAST_SPACE, " ")}
    return ParsedFile(kind, guess, {key: _normalize_rows(rows) for key, rows in candidates.items()})
