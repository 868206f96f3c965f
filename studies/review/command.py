"""``review``: merge reviewers' choices into a copy of your table, with all its rows and columns."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from noisyderm.errors import InputError, raise_if_any
from noisyderm.io.files import DataFile
from noisyderm.io.outputs import reserve_new_file
from noisyderm.io.spreadsheets import normalize_column_name
from noisyderm.labels import SEPARATOR, UNLABELLED
from noisyderm.splits import parse_split_name
from noisyderm.tables import schema
from noisyderm.tables.parsing import TableFormat
from noisyderm.tables.parts import read_table
from noisyderm.tables.ratings import CONFLICT, DROP, SETTLED
from studies.arguments import CommandParser
from studies.review.choices import MergedDecision, merge_choices
from studies.review.source import SOURCE_FILE, AuditedNames, AuditSource, get_label_cells
from studies.review.writing import SUFFIXES, find_marks, format_label_cell, write_table


def _load_table(source: AuditSource, moved_path: Path | None) -> tuple[pd.DataFrame, TableFormat, AuditSource]:
    """Read the table anew, to keep edits since the audit. Data without a table get one, in ``source`` too."""
    if source.table is None:
        columns = {"image": ["path"], "label": ["label"], "split": ["split"], "raters": [], "rater": []}
        sheet = pd.DataFrame(map(dict, source.images.values()), dtype=str)
        if source.multi_label:  # a blank cell would be ambiguous
            sheet["label"] = sheet["label"].replace("", SEPARATOR)
        lines = zip(source.images, sheet["path"], sheet["label"], strict=True)
        cells = {path: (name, [label]) for name, path, label in lines}
        return sheet, TableFormat(), source.model_copy(update={"columns": columns, "cells": cells})
    path = moved_path or Path(source.table)
    if not path.is_file():
        raise InputError(f"The table {path} does not exist; pass its current path as --table")
    if moved_path and source.other_tables:
        raise InputError("This audit read a table for each split, so --table cannot replace them; move them back")
    paths = [("train" if source.other_tables else "", str(path)), *source.other_tables]
    parts = [(split, DataFile(part_path)) for split, part_path in paths]
    split_column = next(iter(source.columns["split"]), None)
    # Audits without a schema read all text that is not Unicode as Windows-1252.
    stored_format = source.table_schema.format if source.table_schema else TableFormat(encoding="cp1252")
    names = AuditedNames(source.cells)
    table = read_table(parts, names, source.columns["image"][0], split_column, source.sheet, None, stored_format)
    sheet = table.cells
    missing_columns = [name for name in source.columns["image"] + source.columns["label"] if name not in sheet]
    raise_if_any(missing_columns, f"Audited columns that are missing from {path}")
    return sheet, table.format, source


def _ensure_column(sheet: pd.DataFrame, name: str) -> str:
    """Return the sheet's spelling of the column ``name``, and add the column if it is absent."""
    key = normalize_column_name(name)
    column = next((column for column in sheet.columns if normalize_column_name(column) == key), name)
    sheet[column] = sheet.get(column, "")
    return column


def _store_split(sheet: pd.DataFrame, source: AuditSource) -> None:
    """Write the audit's split, or new labels would change it, and scores before and after would be of other images."""
    splits_by_cell = {cell: source.images[name].split for cell, (name, _) in source.cells.items()}
    splits = sheet[source.columns["image"][0]].map(lambda cell: splits_by_cell.get(cell, ""))
    split_columns = source.columns["split"]
    split_keys = set(map(normalize_column_name, [*schema.SPLIT_COLUMNS, *split_columns]))
    if split_keys.isdisjoint(map(normalize_column_name, sheet.columns)) and not source.ignores_split:
        sheet["split"] = splits
    elif not split_columns or not {"val", "test"} <= set(sheet[split_columns[0]].map(parse_split_name)):
        sheet[_ensure_column(sheet, schema.HELD_OUT_COLUMN)] = splits.replace("train", "")


def _encode_label_cells(label: str, cells: dict[str, str], marks: tuple[str, str], multi_label: bool) -> list[str]:
    """Return a line's label ``cells`` with ``label``. A multi-label review only adds classes, so other cells stay."""
    names = label.split(SEPARATOR) if multi_label else [label]
    if len(cells) == 1:
        return [format_label_cell(names, *cells.values())]
    keys = {name.casefold() for name in names}
    present, absent = marks
    return [present if name.casefold() in keys else cell if multi_label else absent for name, cell in cells.items()]


def _apply_decisions(
    sheet: pd.DataFrame, source: AuditSource, decisions: dict[str, MergedDecision]
) -> dict[str, MergedDecision]:
    """Write ``decisions`` into ``sheet``, and return them as written: a label edited since the audit is a conflict."""
    columns = source.columns
    decision_column = _ensure_column(sheet, schema.DECISION_COLUMN)
    before_column = _ensure_column(sheet, schema.BEFORE_REVIEW_COLUMN)
    reviewers_column = _ensure_column(sheet, schema.REVIEWERS_COLUMN)
    has_ratings = columns["raters"] or columns["rater"]
    label_columns = [_ensure_column(sheet, schema.REVIEWED_LABEL_COLUMN)] if has_ratings else columns["label"]
    marks = find_marks(sheet[label_columns])
    written = {}
    for (line, cell), cells in zip(sheet[columns["image"][0]].items(), get_label_cells(sheet, columns), strict=True):
        image, audited_cells = source.cells.get(cell, ("", []))
        if (merged := decisions.get(image)) is None:
            continue
        old_label = source.images[image].label
        if old_label == UNLABELLED and merged.decision != DROP:  # one added class would make all others negatives
            continue
        new_cells = _encode_label_cells(merged.label, dict(sheet.loc[line, label_columns]), marks, source.multi_label)
        if merged.decision != DROP and cells not in (audited_cells, new_cells):
            merged = MergedDecision(CONFLICT, old_label, f"{merged.reviewers}; the label has changed since the audit")
        if merged.decision not in (CONFLICT, DROP):
            if sheet.loc[line, decision_column].casefold() not in SETTLED and not sheet.loc[line, before_column]:
                sheet.loc[line, before_column] = old_label
            if has_ratings or merged.label != old_label:
                sheet.loc[line, label_columns] = new_cells
        history = " / ".join(filter(None, [sheet.loc[line, reviewers_column], merged.reviewers]))
        sheet.loc[line, [decision_column, reviewers_column]] = [merged.decision, history]
        written[image] = merged
    return written


def _print_summary(decisions: dict[str, MergedDecision], written: dict[str, MergedDecision]) -> None:
    counts = Counter(merged.decision for merged in written.values())
    print(f"Kept {counts['keep']:,}, relabelled {counts['relabel']:,},", end=" ")
    print(f"dropped {counts[DROP]:,}; conflicts: {counts[CONFLICT]:,}.")
    if counts[""]:
        print(f"Not yet verified, as not all of their suggestions have an answer: {counts['']:,} images.")
    for image, merged in written.items():
        if merged.decision == CONFLICT:
            print(f"  Conflict, left as it was: {image} ({merged.reviewers})")
    for image in sorted(decisions.keys() - written.keys()):
        print(f"  Not written, as it is no longer in the table or has no multi-label row: {image}")


def _build_next_arguments(source: AuditSource, output_path: Path) -> list[str]:
    """Return the audit's arguments, followed by those that read the new table in place of the audited data."""
    arguments = [] if source.table else ["--data", "datamodules.ImageTableDataModule"]
    arguments += ["--data.table", str(output_path)]
    if source.other_tables:
        arguments += ["--data.val_table", "", "--data.test_table", ""]
    if source.table_schema and not source.table_schema.format.encoding.startswith("utf-8"):
        arguments += ["--data.encoding", "utf-8-sig"]
    if not source.table and any("_column" in argument for argument in source.arguments):
        for role, column in {"image": "path", "label": "label", "group": "group", "split": "split"}.items():
            arguments += [f"--data.{role}_column", column]
    return [*source.arguments, *arguments]


def main(arguments: Sequence[str]) -> None:
    parser = CommandParser("review", __doc__)
    parser.add_argument("audit", type=Path, help="the audit's directory")
    parser.add_argument(
        "--choices", type=Path, nargs="+", action="extend", required=True, help="files saved by its page"
    )
    parser.add_argument("--out", type=Path, required=True, help=f"a new file: {', '.join(SUFFIXES)}")
    parser.add_argument("--table", type=Path, help="the audited table, if it has moved")
    options = parser.parse_args(arguments)
    if options.out.suffix.lower() not in SUFFIXES:
        parser.error(f"--out is {options.out}; expected one of the suffixes {', '.join(SUFFIXES)}")
    if not (options.audit / SOURCE_FILE).exists():
        raise InputError(f"{options.audit} has no {SOURCE_FILE}; expected the output of `audit`, release 0.4 or later")
    source = AuditSource.read(options.audit / SOURCE_FILE)
    decisions = merge_choices(options.choices, source)
    sheet, table_format, source = _load_table(source, options.table)
    _store_split(sheet, source)
    written = _apply_decisions(sheet, source, decisions)
    with reserve_new_file(options.out):
        write_table(sheet, options.out, table_format)
    _print_summary(decisions, written)
    print(f"Wrote {options.out}; its reviewed labels count as verified. Give `fit` or `audit` these options:")
    print(f"  {shlex.join(_build_next_arguments(source, options.out))}")
