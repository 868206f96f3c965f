"""Each row's group and split, from a table's cells."""

import numpy as np
import pandas as pd

from noisyderm.errors import InputError
from noisyderm.identifiers import Candidate, find_conflict, join_groups, select_identifiers
from noisyderm.io.spreadsheets import normalize_column_name
from noisyderm.splits import find_split_directories, merge_groups, parse_split_name
from noisyderm.tables.label_cells import RowErrors
from noisyderm.tables.normalization import is_placeholder, normalize_labels
from noisyderm.tables.schema import TableSchema


def _has_majority_group(groups: pd.Series) -> bool:
    return groups.value_counts().max() > len(groups) / 2


def _normalize_ids(cells: pd.Series) -> pd.Series:
    codes, distinct = pd.factorize(normalize_labels(cells.mask(is_placeholder(cells, ("NA", "none")), "")))
    key_codes = pd.factorize(distinct.str.replace(r"^0+([0-9])", r"\1", regex=True))[0]  # Excel turns 007 into 7
    first_indices = np.unique(key_codes, return_index=True)[1]
    return pd.Series(distinct[first_indices[key_codes[codes]]], cells.index, name=cells.name)


def _is_followed_by_blank(cells: pd.Series) -> pd.Series:
    """Return whether each filled cell has a blank below it, as when merged cells are saved as CSV."""
    return (cells.shift(-1) == "")[cells != ""]


def _merge_id_columns(ids: pd.DataFrame, is_explicit: bool, notes: list[str]) -> pd.Series:
    """Return the group of each row of ``ids``, all of which have at least one ID."""
    first = ids.columns[0]
    is_complete_patient_id = (ids[first] != "").all() and normalize_column_name(first) != "group"
    groups = pd.Series("", ids.index)
    for name in ids:
        groups = groups.where(groups != "", ids[name])
    for name in ids.columns[1:]:
        merged = pd.Series(merge_groups(groups, ids[name].where(ids[name] != "", "\0" + groups)), ids.index)
        if is_explicit or _has_majority_group(groups) or not _has_majority_group(merged):
            groups = merged
        elif is_complete_patient_id and normalize_column_name(name).startswith(("lesion", "case")):
            notes.append(f"{name} is not used: its values seem to be numbered within each {first}.")
        else:
            raise InputError(f"{first} and {name} put most images in one group; set --data.group_column to one or both")
    return groups


def read_groups(cells: pd.DataFrame, is_explicit: bool, notes: list[str]) -> pd.Series:
    """Group the rows that have the same value in any column; "" for none. ``is_explicit``: the user named them."""
    ids = cells.apply(_normalize_ids)
    ids = ids.loc[:, (ids != "").any()]
    if len(empty_columns := cells.columns.difference(ids.columns)):
        notes.append(f"{', '.join(empty_columns)} is empty, and groups no images.")
    if ids.columns.empty:
        return pd.Series("", cells.index)
    groups = _merge_id_columns(ids[(ids != "").any(axis=1)], is_explicit, notes).reindex(cells.index, fill_value="")
    first = ids.iloc[:, 0]
    if missing_count := (~groups.isin(groups[first != ""].unique())).sum():
        looks_merged = first.iloc[0] and first[first != ""].is_unique and _is_followed_by_blank(first).mean() > 0.5
        if looks_merged and missing_count > len(ids) / 4 and not is_explicit:
            raise InputError(
                f"The values of {first.name} are unique and followed by blanks. If a blank means the same as above,"
                f" fill it in; if it means unknown, set --data.group_column to {list(ids)}"
            )
        notes.append(f"Rows with no known {first.name}, whose images may lie in two splits: {missing_count:,}.")
    return groups


def infer_group_columns(cells: pd.DataFrame, schema: TableSchema, splits: pd.Series, notes: list[str]) -> list[str]:
    """Return ``schema.groups`` and the columns without a role whose values repeat as identifiers do."""
    if not (unused := schema.list_unused(cells)):
        return schema.groups
    if schema.rater_id:
        cells = cells.drop_duplicates(schema.image)
    groups = pd.Series("", cells.index)
    for name in schema.groups:
        frequencies = cells[name].value_counts(normalize=True)
        if len(frequencies) >= 8:  # fewer are numbered within a patient, and a frequent one is a placeholder
            groups = join_groups(groups, cells[name].mask(cells[name].isin(frequencies.index[frequencies > 0.25]), ""))
    label_columns = schema.labels or schema.raters[:1]
    labels = cells[label_columns[0]].str.cat(cells[label_columns[1:]], sep="|")
    candidates = (Candidate(name, cells[name]) for name in unused)
    patient_columns = [name for name in schema.groups if normalize_column_name(name).startswith(("pat", "subj"))]
    min_score = 5 if any((cells[name] != "").all() for name in patient_columns) else 2
    selected = select_identifiers(candidates, groups, labels, cells[unused], min_score)
    inferred = [candidate.name for candidate in selected]
    has_named_groups = (groups != "").any()
    for name in inferred:
        ids = _normalize_ids(cells[name])
        if conflict := find_conflict(groups, ids, splits.reindex(cells.index, fill_value="")):
            others = f"[{','.join(schema.groups)}]" if schema.groups else ""
            raise InputError(
                f"The values of {name} repeat as a patient's ID does, but {conflict}. If it is one, correct the table"
                f' and set --data.group_column "{name}"; if not, set --data.group_column "{others}"'
            )
        groups = join_groups(groups, ids)
        notes.append(f"{name} is a group, as its values repeat like patient IDs; --data.group_column overrules this.")
    return schema.groups + inferred if has_named_groups else inferred + schema.groups


def read_splits(table: pd.DataFrame, schema: TableSchema, errors: RowErrors) -> pd.Series:
    cells = table[schema.split] if schema.split else pd.Series("", table.index)
    splits = cells.map({text: parse_split_name(text) for text in cells.unique()})
    invalid = cells[(splits == "") & (cells != "")]
    errors += [(line, f"the split is {text!r}, not train, val or test") for line, text in invalid.items()]
    precedes_blank = _is_followed_by_blank(splits)
    filled = splits[splits != ""]
    has_single_held_out = (precedes_blank & ~filled.duplicated(keep=False) & (filled != "train")).any()
    if has_single_held_out or ((filled == "train").any() and precedes_blank.mean() > 0.5 and filled.nunique() > 1):
        raise InputError(f"A blank in {cells.name} may mean train, or the same as above (merged cells); fill them in")
    if schema.held_out_at_review:
        held_out = table[schema.held_out_at_review]
        splits = splits.mask(splits.isin(["", "train"]) & held_out.isin(["val", "test"]), held_out)
    return splits


def infer_splits_from_paths(paths: pd.Series, notes: list[str]) -> pd.Series:
    """Return the split that each path's directory names, if the directories name at least two."""
    directories = [path.split("/")[:-1] for path in paths]
    level, splits = find_split_directories(directories)
    if len(set(splits.values()) - {""}) < 2:
        return pd.Series("", paths.index)
    notes.append(f'The directories {", ".join(sorted(splits))} give the split; --data.split_column "" ignores them.')
    return pd.Series([splits[parts[level]] if len(parts) > level else "" for parts in directories], paths.index)
