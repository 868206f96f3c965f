"""Conversion of a table's cells to rows of (file, label, group, split). Every invalid row is reported."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd

from noisyderm.errors import InputError, raise_if_any
from noisyderm.io.files import DataFile
from noisyderm.io.image_lookup import DirectoryIndex, ImageIndex, get_relative_paths
from noisyderm.io.spreadsheets import NOT_CALCULATED, UNNAMED, normalize_column_name
from noisyderm.labels import SKIP_HINT, check_single_labels
from noisyderm.tables import ratings
from noisyderm.tables.groups_and_splits import infer_group_columns, infer_splits_from_paths, read_groups, read_splits
from noisyderm.tables.label_cells import RowErrors, SingleLabelParser, check_separated_classes
from noisyderm.tables.multi_label_cells import MultiLabelParser
from noisyderm.tables.parts import JoinedTable, TableParts, read_table
from noisyderm.tables.schema import TableOptions, TableSchema, resolve_consensus_columns, resolve_schema


@dataclass(frozen=True)
class LabelTable:
    rows: pd.DataFrame  # as ``NoisyDataModule.read_rows`` returns them
    notes: list[str]  # how the table was interpreted
    cells: pd.DataFrame  # by line
    schema: TableSchema
    files: pd.Series  # by line
    dropped_count: int  # of the images that a review dropped
    left_out: list[str]  # the error of each row that ``skip_unusable`` removed
    excluded_images: list[str]  # the names in ``exclude`` that the table has


def _count_matches(table: JoinedTable, index: ImageIndex) -> int:
    names = table.cells[table.image_column]
    return sum(len(match) == 1 for match in index.find_files(names.iloc[:: len(names) // 1000 + 1].tolist()))


def _locate_table(read: Callable[[ImageIndex], JoinedTable], images: ImageIndex) -> tuple[JoinedTable, ImageIndex]:
    """Read the table, with the index that its rows name: that of the images, or that of their directories."""
    try:
        table = read(images)
    except InputError:
        with suppress(InputError):
            if _count_matches(table := read(directories := DirectoryIndex(images)), directories):
                return table, directories
        raise
    match_count = _count_matches(table, images)
    if match_count < min(len(table.cells), 1000) / 2:
        with suppress(InputError):
            if _count_matches(other := read(directories := DirectoryIndex(images)), directories) > match_count:
                return other, directories
    return table, images


def _match_files(names: pd.Series, index: ImageIndex, errors: RowErrors) -> pd.Series:
    files: dict[int, DataFile] = {}
    texts = names.tolist()
    for line, name, match in zip(names.index.tolist(), texts, index.find_files(texts), strict=True):
        if not match:
            errors.append((line, index.describe_missing_image(name) if name else "no image name"))
        elif len(match) > 1:
            errors.append((line, f"{name!r} could be any of {len(match)} files, such as {match[0]} and {match[1]}"))
        else:
            files[line] = match[0]
    return pd.Series(list(files.values()), list(files), dtype=object)


def _expand_directories(table: JoinedTable, rows: pd.DataFrame, index: DirectoryIndex) -> pd.DataFrame:
    """Repeat each row for the images in its directory, which are one group."""
    paths = get_relative_paths(rows["file"].tolist(), index.root)
    rows = rows.assign(group=rows["group"].mask(rows["group"] == "", paths))
    rows = rows.assign(file=[index.contents[directory] for directory in rows["file"]]).explode("file")
    lines = rows.index[rows["file"].duplicated(keep=False)].unique()
    raise_if_any(list(map(table.format_line, lines)), f"Rows of {table.name} whose directories contain one another")
    return rows


def _find_repeated_images(table: JoinedTable, rows: pd.DataFrame, skip_unusable: bool) -> RowErrors:
    """Report each further line of an image; with ``skip_unusable`` the first line too, unless all agree with it."""
    errors = RowErrors()
    rows = rows[rows["file"].duplicated(keep=False)]
    first_lines: dict[DataFile, int] = {}
    label_and_split = rows.iloc[:, 0] + "\0" + rows["split"]
    for line, file in rows["file"].dropna().items():
        if (first := first_lines.setdefault(file, line)) != line:
            name = table.cells.loc[line, table.image_column]
            errors.append((line, f"{name!r} is already on {table.format_line(first)}"))
            if skip_unusable and label_and_split[line] != label_and_split[first]:
                errors.append((first, f"{name!r} has another label or split on {table.format_line(line)}"))
    return errors


def _check_columns(table: JoinedTable, schema: TableSchema) -> None:
    for name in (name for names in schema.to_roles().values() for name in names):
        if name not in table.cells:
            raise InputError(f"{table.name} no longer has the column {name!r}; it has {', '.join(table.cells.columns)}")
        if len(lines := table.cells.index[table.cells[name] == NOT_CALCULATED]):
            raise InputError(
                f"{table.name}: {name} holds {len(lines):,} formulas without a value, the first on"
                f" {table.format_line(lines[0])}. Save the workbook from Excel or LibreOffice to store the values"
            )


def _describe_schema(table: JoinedTable, schema: TableSchema) -> list[str]:
    columns = schema.to_roles()
    roles = ("image", "label", "true label", "raters", "rater", "verified", "split")
    assigned = [f"{role}: {', '.join(columns[role])}" for role in roles if columns[role]]
    groups = ", ".join(schema.groups) or "none"
    notes = [f"Columns of {table.name}: {'; '.join(assigned)}; group: {groups}."]
    if schema.ignored:
        suffix = f" and {len(schema.ignored) - 20:,} more" if len(schema.ignored) > 20 else ""
        notes.append(f"Ignored columns: {', '.join(schema.ignored[:20])}{suffix}.")
    if schema.names_directories:
        notes.append("Each row names a directory, whose images have its label and are one group.")
    if not schema.verified and "dxtype" in map(normalize_column_name, table.cells.columns):
        notes.append("To take histology as certain, add --data.verified_column dx_type --data.verified_values [histo]")
    return notes


def _raise_row_errors(table: JoinedTable, errors: RowErrors) -> None:
    heading = f"Invalid rows in {table.name}"
    if any("is already on line" in message for _, message in errors):
        heading += "; if each row is one rater's label, set --data.rater_id_column"
    raise_if_any([f"{table.format_line(line)}: {message}" for line, message in sorted(set(errors))], heading, SKIP_HINT)


def _check_held_out_labels(table: JoinedTable, splits: pd.Series, labelled_splits: pd.Series) -> None:
    """Reject a given val or test split without any label, which a random split would replace."""
    for split in ("test", "val"):
        if (row_count := (splits == split).sum()) and not (labelled_splits == split).any():
            option = f'{split}_table ""' if len(table.part_names) > 1 else 'split_column ""'
            raise InputError(
                f"None of the {row_count:,} {split} rows of {table.name} has an image and a label. Label them, or name"
                f" their --data.label_column; to hold out training images instead, set --data.{option}"
            )


def read_labels(
    parts: TableParts,
    index: ImageIndex,
    options: TableOptions,
    exclude: Sequence[str] = (),
    multi_label: bool | None = False,
    skip_unusable: bool = False,
    stored_schema: TableSchema | None = None,
) -> LabelTable:
    """Read the table's cells, resolve its schema, and build a row for each image that is not in ``exclude``."""
    stored_format = stored_schema.format if stored_schema else None
    settings = (options.image, options.split, options.sheet, options.encoding, stored_format)
    table, index = _locate_table(lambda images: read_table(parts, images, *settings), index)
    all_cells = table.cells[[name for name in table.cells.columns if not name.startswith(UNNAMED)]]
    schema = stored_schema or resolve_schema(all_cells, table.image_column, options)
    _check_columns(table, schema)
    notes = list(table.notes)
    parser = (MultiLabelParser if multi_label else SingleLabelParser)(options, notes)
    errors = parser.errors

    decisions = ratings.read_decisions(all_cells, schema, errors)
    if dropped_count := all_cells[schema.image][decisions == ratings.DROP].nunique():
        notes.append(f"Images that a review has dropped: {dropped_count:,}.")
    is_excluded = all_cells[schema.image].isin(exclude)
    excluded = all_cells[schema.image][is_excluded].tolist()
    cells = all_cells[~is_excluded & (decisions != ratings.DROP)]
    files = _match_files(cells[schema.image], index, errors)
    splits = read_splits(all_cells, schema, errors)[cells.index]
    if is_split_by_path := not schema.split and not schema.held_out_at_review and options.split is None:
        paths = pd.Series(get_relative_paths(files.tolist(), index.root), files.index)
        splits = infer_splits_from_paths(paths, notes).reindex(cells.index, fill_value="")
    is_held_out = splits.isin(["val", "test"])

    if not stored_schema:  # these roles depend on the split
        if schema.raters and not schema.verified:
            schema = schema.replace(labels=resolve_consensus_columns(cells, schema, options, is_held_out))
        if options.group is None:
            schema = schema.replace(groups=infer_group_columns(all_cells, schema, splits, notes))
    is_directories = isinstance(index, DirectoryIndex)
    schema = schema.replace(ignored=schema.list_unused(cells), names_directories=is_directories, format=table.format)
    table.check_encoding([*schema.labels, *schema.true_labels, *schema.raters])
    notes[:0] = _describe_schema(table, schema)
    # Read from all rows, because a removed row may link two groups.
    groups = read_groups(all_cells[schema.groups], options.group is not None, notes)
    if multi_label is None:
        for name in schema.labels[:1] + schema.raters:
            check_single_labels(cells[name])
            check_separated_classes(cells[name])

    is_reviewed = decisions[cells.index].isin(ratings.SETTLED)
    rows = ratings.read_annotations(cells, schema, is_held_out, is_reviewed, parser)
    given = rows.columns[0]
    rows = rows.assign(group=groups, split=splits, file=files)
    if is_split_by_path and splits.ne("").any():
        rows["split_by_folder"] = True
    if schema.review_decision:
        rows["reviewed"] = is_reviewed
    if not schema.rater_id:
        errors += _find_repeated_images(table, rows, skip_unusable)
    elif len(valid_rows := rows.drop(index=[line for line, _ in errors], errors="ignore")):
        rows, conflicts = ratings.merge_rating_rows(valid_rows, given)
        _raise_row_errors(table, conflicts if skip_unusable else [])
        errors += conflicts
    if "ratings" in rows:
        rows = ratings.apply_majority_vote(rows, given, notes)
    if schema.true_labels:
        lacks_truth = ~parser.encoder.is_labelled(rows["label"]) & parser.encoder.is_labelled(rows[given])
        errors += [(line, f"no label in {schema.true_labels[0]}") for line in rows.index[lacks_truth]]

    errors_by_line = dict(sorted(errors))
    rows = rows.drop(index=list(errors_by_line), errors="ignore")
    files = files.drop(index=list(errors_by_line), errors="ignore")
    if not skip_unusable or rows.empty:
        _raise_row_errors(table, errors)
    if not parser.encoder.is_labelled(rows[given]).any():
        raise InputError(f"No image in {table.name} has a label")
    _check_held_out_labels(table, splits, rows["split"][parser.encoder.is_labelled(rows["label"])])
    if isinstance(index, DirectoryIndex):
        rows = _expand_directories(table, rows, index).reset_index(drop=True)
        files = files.map(index.contents.get).explode()
    left_out = [f"{table.format_line(line)}: {message}" for line, message in errors_by_line.items()]
    notes = list(dict.fromkeys(notes))
    return LabelTable(rows, notes, cells.reindex(files.index), schema, files, dropped_count, left_out, excluded)
