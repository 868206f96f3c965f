"""Parsing of label cells: a class name, a list such as a|b, or an indicator column for each class."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import pandas as pd

from noisyderm.errors import InputError
from noisyderm.labels import SEPARATOR, SingleLabelEncoder
from noisyderm.tables.normalization import normalize_labels, parse_list
from noisyderm.tables.schema import ABSENT, PRESENT, TableOptions

# ISIC 2017 has no column for its third class.
_KNOWN_REST_CLASSES: dict[tuple[str, ...], str] = {("melanoma", "seborrheic_keratosis"): "nevus"}

RowErrors = list[tuple[int, str]]  # line and message


def check_separated_classes(cells: pd.Series) -> None:
    """Reject a label such as ``a, b`` if each of its parts is also a label, for data whose ``multi_label`` is unset."""
    labels = {text.casefold(): text for text in cells.unique().tolist() if text}
    for key, text in labels.items():
        parts = re.split(" *[,;] *", key)
        if len(parts) > 1 and set(parts) <= labels.keys() and not re.fullmatch("[0-9]+,[0-9]+", key):  # a decimal comma
            raise InputError(
                f"{text!r} in {cells.name} may be one class or several. Set --data.multi_label false for one; for"
                " several, start from configs/multi-label.yaml, which sets it to true"
            )


@dataclass
class LabelParser(ABC):
    """Parses label cells, and collects the table's row errors and notes. A subclass for each label encoder."""

    encoder: ClassVar[SingleLabelEncoder]
    options: TableOptions
    notes: list[str]
    errors: RowErrors = field(default_factory=list)

    @abstractmethod
    def _parse_names(self, cells: pd.Series) -> pd.Series: ...

    @abstractmethod
    def _decode_indicators(self, ones: pd.DataFrame, is_valid: pd.Series, is_blank: pd.Series) -> pd.Series: ...

    def _normalize_labels(self, labels: pd.Series) -> pd.Series:
        return normalize_labels(labels)

    def _parse_labels(self, cells: pd.DataFrame) -> pd.Series:
        if len(cells.columns) < 2:
            return self._parse_names(cells.iloc[:, 0]) if len(cells.columns) else pd.Series("", cells.index)
        ones = cells.apply(lambda column: column.str.fullmatch(PRESENT, case=False))
        valid = ones | cells.apply(lambda column: column.str.fullmatch(ABSENT, case=False))
        for line, name in valid[~valid.all(axis=1)].idxmin(axis=1).items():
            self.errors.append((line, f"{name} is {cells.loc[line, name]!r}, not 0 or 1"))
        return self._decode_indicators(ones, valid.all(axis=1), (cells == "").all(axis=1))

    def _parse_true_labels(self, cells: pd.DataFrame, given: pd.Series, label_columns: list[str]) -> pd.Series:
        """Parse the true labels. A column ``true_cat`` or ``cat (histology)`` is that of ``cat``, at any index."""
        if len(cells.columns) == 1:
            return self._parse_labels(cells)
        given_classes = {name for label in self._normalize_labels(given).unique() for name in label.split(SEPARATOR)}
        classes = label_columns if len(label_columns) > 1 else sorted(given_classes - {""})
        matched = []
        for column in map(str.casefold, cells.columns):
            matches = [name for name in classes if column.startswith(key := name.casefold()) or column.endswith(key)]
            matched.append(max(matches, key=len, default=""))
        if sorted(matched) != sorted(classes):
            raise InputError(
                f"true_label_column needs one column for each of {', '.join(classes)}, whose name starts or ends with"
                f" that class; it has {', '.join(cells.columns)}"
            )
        return self._parse_labels(cells.set_axis(matched, axis=1))

    def parse_columns(
        self, cells: pd.DataFrame, columns: list[str], true_columns: list[str], extra_columns: list[str]
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the labels, and the labels in ``extra_columns``, with one spelling for each class.

        The first frame has ``label`` or, with true labels, ``given_label`` and the true labels as ``label``.
        """
        given = self._parse_labels(cells[columns])
        labels = {"label": given}
        if true_columns:
            labels = {"given_label": given, "label": self._parse_true_labels(cells[true_columns], given, columns)}
        elif len(columns) > 1 and not extra_columns:  # the header fixes the spelling
            return pd.DataFrame(labels), cells[[]]
        parts = [*labels.values(), *(self._parse_names(cells[name]) for name in extra_columns)]
        values = self._normalize_labels(pd.concat(parts, ignore_index=True)).to_numpy().reshape(len(parts), -1)
        parsed = pd.DataFrame(values.T, cells.index, [*labels, *extra_columns], dtype=str)
        return parsed.iloc[:, : len(labels)], parsed.iloc[:, len(labels) :]


class SingleLabelParser(LabelParser):
    encoder = SingleLabelEncoder()

    def _parse_names(self, cells: pd.Series) -> pd.Series:
        kept = set(map(str, self.options.placeholders.kept))
        lists = {text: parse_list(text) for text in cells.unique().tolist() if text not in kept}
        if several := [text for text, names in lists.items() if names and len(names) > 1]:
            raise InputError(
                f"{cells.isin(several).sum():,} cells of {cells.name}, such as {several[0][:80]!r}, list several"
                " classes. Start from configs/multi-label.yaml, which sets --data.multi_label true; if such a cell is"
                " one class, list it in --data.keep_labels"
            )
        if singles := {text: "".join(names) for text, names in lists.items() if names is not None}:
            cells = cells.map(singles).fillna(cells).astype(str)
        return self.options.placeholders.blank_labels(cells, self.notes)

    def _normalize_labels(self, labels: pd.Series) -> pd.Series:
        self.options.placeholders.check_missing_codes(labels)
        return normalize_labels(labels)

    def _decode_indicators(self, ones: pd.DataFrame, is_valid: pd.Series, is_blank: pd.Series) -> pd.Series:
        mark_counts = ones.sum(axis=1)
        for line, row in ones[is_valid & (mark_counts > 1)].iterrows():
            marked = " and ".join(ones.columns[row])
            self.errors.append((line, f"needs one 1, but has it for {marked}; --data.multi_label true allows several"))
        rest_class = self.options.rest_class
        if rest_class is None:
            rest_class = _KNOWN_REST_CLASSES.get(tuple(sorted(map(str.casefold, ones.columns))))
        is_unmarked = is_valid & (mark_counts == 0) & (~is_blank | bool(self.options.rest_class))
        if rest_class is None:
            message = 'marks no class; set --data.rest_class to the class of such rows, or to "" for no label'
            self.errors += [(line, message) for line in ones.index[is_unmarked]]
        elif rest_class and is_unmarked.any():
            self.notes.append(f"Rows that mark no class, and so are {rest_class}: {is_unmarked.sum():,}.")
        return ones.idxmax(axis=1).astype(str).mask(mark_counts == 0, "").mask(is_unmarked, rest_class or "")
