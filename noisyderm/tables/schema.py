"""Column resolution: the role of each column of a table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NoReturn, Self

import pandas as pd

from noisyderm.errors import InputError
from noisyderm.io.records import Record
from noisyderm.io.spreadsheets import UNNAMED, normalize_column_name
from noisyderm.splits import parse_split_name
from noisyderm.tables.normalization import Placeholders
from noisyderm.tables.parsing import TableFormat

ONE = r"1([.,]0*)?(e[+-]?0+)?|true"
ZERO = r"0([.,]0*)?(e[+-]?0+)?|false|"
CROSS = "[x×✓✔]"
YES = "yes|y"
NO = "no|n|-"
PRESENT = f"{ONE}|{CROSS}|{YES}"
ABSENT = f"{ZERO}|{NO}"
INDICATOR = f"{PRESENT}|{ABSENT}"

# In order of preference.
IMAGE_COLUMNS = ("path", "image_path", "file_path", "filename", "file", "image_file", "image", "image_name",
                 "image_id", "isic_id", "img", "img_id", "photo")  # fmt: skip
LABEL_COLUMNS = ("label", "class", "class_name", "diagnosis", "dx", "diagnostic", "category", "target")
_PERSON_COLUMNS = [f"{person} {suffix}".strip() for person in ("patient", "subject", "participant")
                   for suffix in ("", "id", "number", "num", "no", "nr", "#", "code", "name")]  # fmt: skip
GROUP_COLUMNS = ("group", "group_id", *_PERSON_COLUMNS, "pid", "mrn", "case", "case_id", "lesion", "lesion_id")
_TEST_STEM = r"te|tst|(test|teszt|тест|テスト|테스트|測試)(?!ed|i[cs]|es).*"  # a loanword in most languages
SPLIT_COLUMNS = ("split", "subset", "set", "partition")
# Names that have other meanings too, so the content must confirm them.
_GENERIC_COLUMNS = ("class", "category", "target", "choice", "group", "case", "lesion", "subject", "set", "subset")
_LABEL_WORD = re.compile("label|diagn|finding|disease|patholog|histolog|befund|диагноз|truth")
_METADATA_WORD = re.compile(
    "sex|gender|geschlecht|^age|site|locali[sz]|lokalis|location|region|anatom|side|lateral|view|skin|fitzpatrick|source"
    "|dataset|hospital|cent(er|re)|device|camera|scanner|modality|dxtype|licen[cs]e|attribution|annotator|date|tedat$"
)

# The columns that `review` adds.
DECISION_COLUMN = "review_decision"
BEFORE_REVIEW_COLUMN = "label_before_review"
REVIEWED_LABEL_COLUMN = "reviewed_label"
REVIEWERS_COLUMN = "reviewed_by"
HELD_OUT_COLUMN = "held_out_at_review"  # beside a split column that does not assign val or test
_REVIEW_COLUMNS = (DECISION_COLUMN, BEFORE_REVIEW_COLUMN, REVIEWED_LABEL_COLUMN, HELD_OUT_COLUMN)
_NON_LABEL_COLUMNS = (*IMAGE_COLUMNS, *GROUP_COLUMNS, *SPLIT_COLUMNS, *_REVIEW_COLUMNS, REVIEWERS_COLUMN)


@dataclass(frozen=True)
class TableOptions:
    """The user's options for a table; ``None`` means automatic. ``ImageTableDataModule`` documents each."""

    image: str | None = None
    label: str | list[str] | None = None
    group: str | list[str] | None = None
    split: str | None = None
    true_label: str | list[str] | None = None
    raters: list[str] | None = None
    rater_id: str | None = None
    verified: str | None = None
    verified_values: Sequence[str | int | bool] | None = None
    sheet: str | None = None
    rest_class: str | None = None
    placeholders: Placeholders = field(default_factory=Placeholders)
    encoding: str | None = None
    uncertain_labels: Literal["negative", "positive", "unknown"] | None = None
    blank_rows: Literal["unlabelled", "negative"] | None = None
    label_separator: str | None = None


class TableSchema(Record):
    """The columns of each role, as the table spells them. A role that the table lacks is ``None`` or empty."""

    file_kind: ClassVar[str] = "table schema"

    image: str
    labels: list[str]  # one column of class names, or an indicator column for each class
    true_labels: list[str]
    raters: list[str]  # wide format: a column for each rater
    rater_id: str | None  # long format: a row for each rating
    verified: str | None
    groups: list[str]
    split: str | None
    review_decision: str | None
    label_before_review: str | None
    reviewed_label: str | None
    held_out_at_review: str | None
    ignored: Sequence[str] = ()
    names_directories: bool = False  # a row labels every image in a directory
    format: TableFormat = TableFormat()

    def to_roles(self) -> dict[str, list[str]]:
        """Return the columns under the role names that source.json stores and messages show."""
        roles = ("image", "label", "true label", "raters", "rater", "verified", "group", "split", *_REVIEW_COLUMNS)
        columns = zip(roles, dict(self).values(), strict=False)
        return {role: [names] if isinstance(names, str) else names or [] for role, names in columns}

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def list_unused(self, cells: pd.DataFrame) -> list[str]:
        used = {name for names in self.to_roles().values() for name in names}
        return [name for name in cells if name not in used and name != REVIEWERS_COLUMN]


def format_columns(cells: pd.DataFrame) -> str:
    """List each column with a few of its values, for an error message."""
    examples = {name: column[column != ""].unique()[:4] for name, column in cells.iloc[:, :40].items()}
    lines = [f"  {name}: {', '.join(value[:40] for value in values)}" for name, values in examples.items()]
    if len(cells.columns) > len(lines):
        lines.append(f"  and {len(cells.columns) - len(lines):,} more")
    return "\n".join(lines).replace(UNNAMED, "unnamed column ")


def _match_columns(cells: pd.DataFrame, requested: str | list[str] | None, defaults: Sequence[str] = ()) -> list[str]:
    """Return the ``requested`` columns, which must exist, or else those of ``defaults`` that exist."""
    by_key = {normalize_column_name(name): name for name in cells.columns}
    if requested is None:
        return [by_key[key] for key in map(normalize_column_name, defaults) if key in by_key]
    names = [name for name in ([requested] if isinstance(requested, str) else requested) if name]
    for name in names:
        if normalize_column_name(name) not in by_key:
            raise InputError(f"The table has no column {name!r}; it has {', '.join(cells.columns)}")
    return [by_key[normalize_column_name(name)] for name in names]


def _match_column(cells: pd.DataFrame, requested: str | None, *defaults: str) -> str | None:
    return next(iter(_match_columns(cells, requested, defaults)), None)


def _check_unambiguous(cells: pd.DataFrame, candidates: list[str], role: str) -> None:
    if len(candidates) > 1:
        message = f"Each of {', '.join(candidates)} could be the {role} column; set --data.{role}_column."
        raise InputError(f"{message}\n{format_columns(cells[candidates])}")


def _find_indicator_columns(value_counts: dict[str, pd.Series]) -> list[str]:
    """Return the columns that mostly hold one kind of indicator.

    Their few other values are then reported by line, so that a class is not dropped silently.
    """
    for pattern in (f"-?(?:{ONE}|{ZERO})", CROSS, f"{YES}|{NO}"):
        masks = {name: counts.index.str.fullmatch(pattern, case=False) for name, counts in value_counts.items()}
        names = [name for name, counts in value_counts.items() if counts[masks[name]].sum() > counts.sum() / 2]
        if len(names) > 1:
            return names
    return []


def _is_label_candidate(column: pd.Series, indicators: pd.DataFrame) -> bool:
    """Return whether ``column`` is mostly filled with recurring values, or is a class with another kind of mark."""
    is_filled = column != ""
    if len(indicators.columns) and is_filled.any() and (indicators[is_filled] == "").all(axis=None):
        return True
    values = column[is_filled].drop_duplicates()
    max_value_count = 10 if values.str.fullmatch(r"[-0-9.,]+").all() else len(column) / 3  # excludes ages
    if len(indicators.columns) == 2:  # as likely to be sex, or any other flag
        max_value_count = len(column) / 2
    return 2 <= len(values) <= max_value_count and is_filled.mean() > 0.5


def _is_generic(name: str) -> bool:
    return normalize_column_name(name) in _GENERIC_COLUMNS


def _determines(first: pd.Series, second: pd.Series) -> bool:
    """Return whether each value of ``first`` occurs with only one value of ``second``, where both are filled."""
    pairs = pd.DataFrame({0: first, 1: second})[(first != "") & (second != "")].drop_duplicates()
    return len(pairs) > 1 and pairs[0].is_unique


def _parse_splits(column: pd.Series) -> pd.Series | None:
    """Return the split of each cell, or ``None`` if ``column`` does not hold split names."""
    if column.iloc[:1000].nunique() > 20 or len(values := column.unique().tolist()) > 20:
        return None
    splits = {text: parse_split_name(text) for text in values}
    split_count = len(set(splits.values()) - {""})
    key = normalize_column_name(str(column.name))
    # "train" is a class too.
    needs_two = key in LABEL_COLUMNS or (key not in SPLIT_COLUMNS and not 1 < len(values) <= 3)
    return column.map(splits) if split_count >= (2 if needs_two else 1) else None


def _resolve_split_column(cells: pd.DataFrame) -> str | None:
    """Return the column that holds split names. Columns that agree with it are redundant."""
    named = _match_columns(cells, None, SPLIT_COLUMNS)
    splits = {
        name: parsed for name in dict.fromkeys([*named, *cells]) if (parsed := _parse_splits(cells[name])) is not None
    }
    if not splits:
        for name in named:
            value_count = cells[name][cells[name] != ""].nunique()
            if value_count > 1 and (value_count <= 3 or not _is_generic(name)):
                _raise_unknown_splits(cells, name)
        return next((name for name in named if (cells[name] == "").all()), None)
    first = next(iter(splits))
    assigned = splits[first].replace("", "train")
    others = [name for name, parsed in splits.items() if ((parsed != "") & (parsed != assigned)).any()]
    _check_unambiguous(cells, [first, *others], "split")
    if ((splits[first] == "") & (cells[first] != "")).mean() > 0.1:
        _raise_unknown_splits(cells, first)
    return first


def _resembles_split_column(column: pd.Series) -> bool:
    """Detect a flag such as fastai's ``is_valid``, or up to three values of which one resembles "test"."""
    if column.iloc[:1000].nunique() > 3 or not 1 < len(values := column.unique().tolist()) <= 3:
        return False
    if parse_split_name(re.sub("(?i)^(is|in|use|for)[ _]?", "", str(column.name))):
        return bool(column.str.fullmatch(INDICATOR, case=False).all())
    return any(re.fullmatch(_TEST_STEM, value.casefold()) for value in values)


def _raise_unknown_splits(cells: pd.DataFrame, name: str) -> NoReturn:
    raise InputError(
        f"{name} may give the split, but its values are not train, val and test. If it does, write those; if not, set"
        f' --data.split_column ""\n{format_columns(cells[[name]])}'
    )


def _find_rival_labels(cells: pd.DataFrame, name: str) -> list[str]:
    """Return the other columns of ``cells`` that could be the label, and that classify the images differently."""
    is_coded = cells[name].drop_duplicates().str.fullmatch(r"[-0-9.]*").all()  # prepared for training
    rivals = []
    for other, column in cells.drop(columns=name).items():
        key = normalize_column_name(str(other))
        if not _LABEL_WORD.search(key) and (is_coded or _METADATA_WORD.search(key)):
            continue
        has_digits = column.drop_duplicates().str.contains("[0-9]").mean() > 0.5  # an ID or a measurement
        if (has_digits and not _LABEL_WORD.search(key)) or not _is_label_candidate(column, cells[[]]):
            continue
        if not (_determines(column, cells[name]) and _determines(cells[name], column)):
            rivals.append(str(other))
    return rivals


def _is_group_column(cells: pd.DataFrame, name: str, labels: pd.Series) -> bool:
    """Return whether a column named like a group holds IDs, and not the class names or a value for each class."""
    if not _is_generic(name) or len(values := cells[name][cells[name] != ""].drop_duplicates().str.casefold()) < 2:
        return True
    has_class_names = values.isin(labels.drop_duplicates().str.casefold()) & ~values.str.isdigit()
    if has_class_names.all() or _determines(labels, cells[name]):
        return False
    if len(values) < 8 and values.str.fullmatch("[^0-9]{2,}").all():
        raise InputError(
            f"{name} may name patients, or be a category such as a diagnosis. Set --data.group_column to it, to the"
            f' column of patients, or to ""\n{format_columns(cells[[name]])}'
        )
    return True


def _resolve_label_columns(cells: pd.DataFrame, requested: str | list[str] | None, schema: TableSchema) -> list[str]:
    """Resolve the label columns by name, or else by content. ``schema`` holds the other roles."""
    if not requested:
        annotations = [*schema.true_labels, *schema.raters, schema.rater_id, schema.verified, schema.split]
        cells = cells.drop(columns=annotations, errors="ignore")
    columns = _match_columns(cells, requested, LABEL_COLUMNS)
    if requested is None:
        columns = columns or _match_columns(cells, None, ["choice"])  # Label Studio's name; ambiguous beside another
        _check_unambiguous(cells, columns, "label")
    reserved = [schema.image, *schema.groups, schema.split, *_match_columns(cells, None, _NON_LABEL_COLUMNS)]
    if requested is None and columns and _is_generic(columns[0]):
        unassigned = [name for name in cells if name not in reserved or name in columns]
        _check_unambiguous(cells, columns + _find_rival_labels(cells[unassigned], columns[0]), "label")
    if columns:
        return columns
    value_counts = {name: cells[name][cells[name] != ""].value_counts() for name in cells if name not in reserved}
    indicators = _find_indicator_columns(value_counts)
    remaining = [name for name in value_counts if name not in indicators]
    candidates = [name for name in remaining if _is_label_candidate(cells[name], cells[indicators])]
    if indicators and not candidates:
        return indicators
    if len(value_counts) == len(candidates) == 1:  # the only column without a role
        has_ids = value_counts[candidates[0]].index.str.fullmatch("[^0-9]+[0-9]{2,}").all()
        if not has_ids and not _METADATA_WORD.search(normalize_column_name(candidates[0])):
            return candidates
    varying = [name for name, counts in value_counts.items() if len(counts) > 1]
    shown = list(dict.fromkeys([*candidates, *indicators, *varying])) or cells.columns
    raise InputError(
        "Cannot determine the label column. Set --data.label_column to its name, or to a list such as [a,b,c] if each"
        f" class has a column.\n{format_columns(cells[shown])}"
    )


def resolve_schema(cells: pd.DataFrame, image_column: str, options: TableOptions) -> TableSchema:
    """Assign the columns of ``cells`` to roles: as ``options`` say, or else by name, or else by content.

    ``image_column`` is the column by which the table was located in its file.
    """
    if options.raters and options.rater_id:
        raise InputError("Set rater_columns (a column per rater) or rater_id_column (a row per rating), not both")
    if options.verified_values and not options.verified:
        raise InputError(f"verified_values {options.verified_values} requires verified_column")
    split = _match_column(cells, options.split)
    if options.split is None:
        others = [options.label, options.true_label, options.raters, options.group, options.verified]
        taken = [name for requested in others for name in _match_columns(cells, requested)]
        taken += _match_columns(cells, None, [image_column, *_REVIEW_COLUMNS, *LABEL_COLUMNS[:1]])
        split = _resolve_split_column(cells.drop(columns=taken))
    schema = TableSchema(
        image=_match_columns(cells, options.image or image_column)[0],
        labels=[],
        true_labels=_match_columns(cells, options.true_label),
        raters=list(dict.fromkeys(_match_columns(cells, options.raters))),
        rater_id=_match_column(cells, options.rater_id),
        verified=_match_column(cells, options.verified),
        groups=list(dict.fromkeys(_match_columns(cells, options.group, GROUP_COLUMNS))),
        split=split,
        review_decision=_match_column(cells, None, DECISION_COLUMN),
        label_before_review=_match_column(cells, None, BEFORE_REVIEW_COLUMN),
        reviewed_label=_match_column(cells, None, REVIEWED_LABEL_COLUMN),
        held_out_at_review=_match_column(cells, None, HELD_OUT_COLUMN),
    )
    if options.group is None:
        schema = schema.replace(groups=[name for name in schema.groups if name != split])
    if schema.verified or not schema.raters:
        schema = schema.replace(labels=_resolve_label_columns(cells, options.label, schema))
    if options.group is None and len(schema.labels) == 1:
        labels = cells[schema.labels[0]]
        schema = schema.replace(groups=[name for name in schema.groups if _is_group_column(cells, name, labels)])
    for name in schema.list_unused(cells) if options.split is None and not split else []:
        if _resembles_split_column(cells[name]):
            _raise_unknown_splits(cells, name)
    return schema


def resolve_consensus_columns(
    cells: pd.DataFrame, schema: TableSchema, options: TableOptions, is_held_out: pd.Series
) -> list[str]:
    """Return the column that labels the val and test rows beside ``schema.raters``, if there is one.

    It holds the raters' classes, and either labels held-out rows without a rating or labels no training row.
    """
    if options.label and not is_held_out.any():
        raise InputError(f"With rater_columns, label_column {options.label!r} is verified labels; set verified_column")
    if options.label or not is_held_out.any():
        return _match_columns(cells, options.label)
    cells = cells[[*schema.raters, *schema.list_unused(cells)]]
    cells = cells.apply(lambda column: column.mask(options.placeholders.match_labels(column), ""))
    classes = {text.casefold() for name in schema.raters for text in cells[name].unique().tolist()}
    is_unrated = is_held_out & (cells[schema.raters] == "").all(axis=1)
    candidates = []
    for name in schema.list_unused(cells):
        is_filled = cells[name] != ""
        is_consensus = is_filled[is_unrated].any() or is_held_out[is_filled].all()
        if is_consensus and cells[name][is_filled].str.casefold().isin(classes).mean() > 0.5:
            candidates.append(name)
    # Any column of numbers may resemble numbered classes, so it also needs a label's name or blank training rows.
    named = _match_columns(cells[candidates], None, LABEL_COLUMNS)
    is_numbered = all(text.isdigit() for text in classes if text)
    candidates = named or [name for name in candidates if not is_numbered or (cells[name][~is_held_out] == "").all()]
    _check_unambiguous(cells, candidates, "label")
    return candidates
