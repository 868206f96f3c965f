"""Parsing of multi-label cells: a list such as a|b, or an indicator column for each class."""

import re
from collections import Counter

import pandas as pd

from noisyderm.errors import InputError, raise_if_any
from noisyderm.labels import SEPARATOR, UNLABELLED, MultiLabelEncoder
from noisyderm.tables.label_cells import LabelParser
from noisyderm.tables.normalization import normalize_labels, parse_list
from noisyderm.tables.schema import ONE, ZERO

_MINUS_ONE = r"[-−]1([.,]0*)?([eE][+-]?0+)?"
_BLANK_ROWS_HINT = (
    "Add --data.blank_rows negative if those images have none of the classes, or --data.blank_rows unlabelled if they"
    " were not annotated."
)
_UNCERTAIN_HINT = (
    "Add --data.uncertain_labels negative to read -1 as 0, positive to read it as 1, or unknown to leave those images"
    " unlabelled."
)
# By ``uncertain_labels``: the cell that replaces -1, and the description in the notes.
_UNCERTAIN_READINGS = {
    "negative": ("0", "read as 0"),
    "positive": ("1", "read as 1"),
    "unknown": ("0", "whose images are unlabelled for all classes"),
}


def _join_list(text: str, separator: str | None) -> str:
    """Convert a list-valued cell to ``a|b``, and an empty list to ``|``, which differs from a blank cell."""
    names = parse_list(text)
    if names is None:
        return text.replace(separator, SEPARATOR) if separator else text
    raise_if_any([name for name in names if SEPARATOR in name], f"Class names that contain {SEPARATOR}")
    return SEPARATOR.join(names) or SEPARATOR


class MultiLabelParser(LabelParser):
    """Returns "" for an image without any class, and ``UNLABELLED`` for one that was not annotated.

    A blank row is unlabelled by default only if the table writes an absent class in another way, as 0 or ``|``.
    """

    encoder = MultiLabelEncoder()

    def _parse_labels(self, cells: pd.DataFrame) -> pd.Series:
        if len(cells.columns) < 2:
            return super()._parse_labels(cells)
        is_uncertain = cells.apply(lambda column: column.str.fullmatch(_MINUS_ONE))
        is_empty = cells == ""
        is_blank = is_empty.all(axis=1)
        empty_count = is_empty[~is_blank].sum().sum()
        errors = self._find_blank_row_errors(is_blank, "a blank cell means 0 in other rows" if empty_count else "")
        if is_uncertain.any(axis=None):
            counts = f"{is_uncertain.sum().sum():,} in {is_uncertain.any(axis=1).sum():,} rows"
            if self.options.uncertain_labels is None:
                columns = ", ".join(cells.columns[is_uncertain.any()][:12])
                errors.insert(0, f"Cells of {columns} hold -1: {counts}. {_UNCERTAIN_HINT}")
            else:
                replacement, description = _UNCERTAIN_READINGS[self.options.uncertain_labels]
                cells = cells.mask(is_uncertain, replacement)
                self.notes.append(f"Cells with -1, {description}: {counts}.")
        if errors:
            raise InputError("\n".join(errors))
        if empty_count:
            self.notes.append(f"Blank cells beside filled ones, read as 0: {empty_count:,}.")
        labels = self._fill_blank_rows(super()._parse_labels(cells), is_blank)
        return labels.mask(is_uncertain.any(axis=1) & (self.options.uncertain_labels == "unknown"), UNLABELLED)

    def _find_blank_row_errors(self, is_blank: pd.Series, ambiguity: str) -> list[str]:
        """Return the error message if ``blank_rows`` must be set. ``ambiguity`` is the reason, or "" for none."""
        if self.options.blank_rows or not ambiguity or not is_blank.any() or is_blank.all():
            return []
        rows = f"{is_blank.sum():,} of {len(is_blank):,} rows"
        return [f"The labels of {rows} are blank, which is ambiguous because {ambiguity}. {_BLANK_ROWS_HINT}"]

    def _fill_blank_rows(self, labels: pd.Series, is_blank: pd.Series) -> pd.Series:
        if not is_blank.any():
            return labels
        if self.options.blank_rows == "negative":
            self.notes.append(f"Blank rows, read as having none of the classes: {is_blank.sum():,}.")
            return labels.mask(is_blank, "")
        hint = "If they have none of the classes, add --data.blank_rows negative."
        self.notes.append(f"Blank rows, read as unlabelled: {is_blank.sum():,}. {hint}")
        return labels.mask(is_blank, UNLABELLED)

    def _parse_names(self, cells: pd.Series) -> pd.Series:
        separator = self.options.label_separator
        kept = set(map(str, self.options.placeholders.kept))
        is_missing = self.options.placeholders.match_labels(cells)  # "not labelled" is not two classes
        kept |= {text for text in cells[is_missing].unique().tolist() if parse_list(text) is None}
        texts = cells.unique().tolist()
        lists = cells.map({text: text if text in kept else _join_list(text, separator) for text in texts})
        is_placeholder = self.options.placeholders.match_labels(lists)
        is_blank = (cells == "") | (is_placeholder & cells.str.fullmatch("[-–—]+"))  # a dash may mean no class
        is_unlabelled = self.options.placeholders.blank_labels(lists[~is_blank], self.notes) == ""
        ambiguity = "" if (lists == SEPARATOR).any() else f"no cell of {cells.name} has {SEPARATOR} for an empty list"
        if errors := self._find_blank_row_errors(is_blank, ambiguity):
            raise InputError(errors[0])
        lists = lists.mask(is_unlabelled.reindex(cells.index, fill_value=False), UNLABELLED)
        return self._fill_blank_rows(lists, is_blank)

    def _decode_indicators(self, ones: pd.DataFrame, is_valid: pd.Series, is_blank: pd.Series) -> pd.Series:
        raise_if_any([name for name in ones.columns if SEPARATOR in name], f"Class names that contain {SEPARATOR}")
        return pd.Series(self.encoder.decode(ones.to_numpy(), list(ones.columns)), ones.index)

    def _parse_true_labels(self, cells: pd.DataFrame, given: pd.Series, label_columns: list[str]) -> pd.Series:
        given = given.mask(given.isin([UNLABELLED, SEPARATOR]), "")
        message = f"no true label; for an image without any class, write 0s or {SEPARATOR}"
        self.errors += [(line, message) for line in cells.index[(cells == "").all(axis=1) & (given != "")]]
        return super()._parse_true_labels(cells, given, label_columns)

    def _normalize_labels(self, labels: pd.Series) -> pd.Series:
        """Sort each list, with each class once and in one spelling."""
        is_labelled = self.encoder.is_labelled(labels)
        lists = labels.where(is_labelled, "")
        _check_list_separator(lists, self.options.label_separator)
        self.options.placeholders.check_missing_codes(lists[~lists.str.isdecimal()])  # 99 may be one of many class IDs
        names = lists.reset_index(drop=True).str.split(SEPARATOR, regex=False).explode().str.strip()
        class_sets: list[set[str]] = [set() for _ in range(len(labels))]
        for row, name in zip(names.index, normalize_labels(names.reset_index(drop=True)).tolist(), strict=True):
            class_sets[row].add(name)
        normalized = pd.Series([SEPARATOR.join(sorted(classes - {""})) for classes in class_sets], labels.index)
        return normalized.where(is_labelled, UNLABELLED)


def _check_list_separator(labels: pd.Series, separator: str | None) -> None:
    """Reject ``a, b`` or ``a b``, which would become one class, if each of its parts also occurs elsewhere."""
    pattern = "[,;]" if labels.str.contains(SEPARATOR, regex=False).any() else "[,;/+& ]+"
    names = {name.strip().casefold() for label in labels.unique() for name in label.split(SEPARATOR)} - {""}
    parts_by_name = {name: {part.strip(" '\"[]") for part in re.split(pattern, name)} for name in sorted(names)}
    part_counts = Counter(part for parts in parts_by_name.values() for part in parts)
    for name, parts in parts_by_name.items():
        if not separator and len(parts) > 1 and all(part_counts[part] > 1 for part in parts):
            candidate = next((character for character in ",;/+&" if character in name), " ")
            raise InputError(
                f'{name!r} would be one class. If it is several, add --data.label_separator "{candidate}" or put'
                f' {SEPARATOR} between classes; if it is one, add --data.label_separator "{SEPARATOR}"'
            )
    if names and all(re.fullmatch(f"{ZERO}|{ONE}|{_MINUS_ONE}", name) for name in names):
        raise InputError("The label column holds only 0 and 1; set --data.label_column to a list of class columns")
