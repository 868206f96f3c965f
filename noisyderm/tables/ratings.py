"""Annotations beyond one label for each image: raters' labels, verified labels, and a review's decisions."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from noisyderm.errors import InputError, raise_if_any
from noisyderm.tables.label_cells import LabelParser, RowErrors
from noisyderm.tables.normalization import normalize_labels
from noisyderm.tables.schema import ONE, ZERO, TableSchema

Ratings = tuple[tuple[str, str], ...]  # pairs of a rater and a label

SETTLED = ("keep", "relabel")
DROP = "drop"
CONFLICT = "conflict"
_VERIFIED = f"{ONE}|yes|y|x|verified"


def _parse_verified(cells: pd.Series, values: Sequence[str | int | bool] | None) -> pd.Series:
    examples = ", ".join(map(repr, cells.value_counts().index[:12]))
    actual = cells.str.casefold()
    actual = actual.mask(actual.str.fullmatch(ONE), "1")
    if values is None:
        if not actual.str.fullmatch(f"{_VERIFIED}|{ZERO}|no|n").all():
            raise InputError(f"{cells.name} holds {examples}; set --data.verified_values to those that mean verified")
        return actual.str.fullmatch(_VERIFIED)
    expected = pd.Series([str(value).strip().casefold() for value in values], dtype=str)
    expected = expected.mask(expected.str.fullmatch(ONE), "1")
    if any(value is True for value in values):  # YAML parses yes as True
        actual = actual.mask(actual == "yes", "1")
    raise_if_any(expected[~expected.isin(actual)].tolist(), f"verified_values not in {cells.name} ({examples})")
    return actual.isin(expected)


def read_decisions(cells: pd.DataFrame, schema: TableSchema, errors: RowErrors) -> pd.Series:
    if not (name := schema.review_decision):
        return pd.Series("", cells.index)
    decisions = cells[name].str.casefold()
    invalid = cells[name][~decisions.isin(["", *SETTLED, DROP, CONFLICT])]
    errors += [(line, f"{name} is {text!r}, not keep, relabel or drop") for line, text in invalid.items()]
    return decisions


def read_annotations(
    cells: pd.DataFrame, schema: TableSchema, is_held_out: pd.Series, is_reviewed: pd.Series, parser: LabelParser
) -> pd.DataFrame:
    """Return the labels (the given ones first), any ``ratings``, and ``verified``. With raters, unverified is "".

    The label of a val or test row that no rater gave is a consensus, and counts as verified.
    """
    if (schema.raters or schema.rater_id) and not parser.encoder.supports_ratings:
        raise InputError("rater_columns and rater_id_column need one class an image, but multi_label is true")
    review_columns = filter(None, [schema.label_before_review, schema.reviewed_label])
    rating_columns = [*schema.raters, *review_columns] if parser.encoder.supports_ratings else []
    labels, rated = parser.parse_columns(cells, schema.labels, schema.true_labels, rating_columns)
    given = labels.iloc[:, 0]
    is_labelled = parser.encoder.is_labelled(given)
    is_verified = pd.Series(False, cells.index)
    if schema.verified:
        is_verified = _parse_verified(cells[schema.verified], parser.options.verified_values) & is_labelled
    if schema.rater_id:
        raters = normalize_labels(cells[schema.rater_id])
        is_verified |= is_held_out & is_labelled & (raters == "")
        votes = given.mask(is_verified, "")
        parser.errors += [(line, "a label, but no rater") for line in cells.index[(raters == "") & (votes != "")]]
        labels["ratings"] = [((rater, label),) if label else () for rater, label in zip(raters, votes, strict=True)]
    elif schema.raters:
        is_consensus = (rated[schema.raters] == "").all(axis=1) | (not schema.verified)
        is_verified |= is_held_out & is_labelled & is_consensus
        pairs_by_row = (zip(schema.raters, row, strict=True) for row in rated[schema.raters].to_numpy().tolist())
        labels["ratings"] = [tuple((rater, label) for rater, label in pairs if label) for pairs in pairs_by_row]
    else:
        if is_reviewed.any() and schema.label_before_review in rated:  # the corrections sample the noise in the rest
            votes = rated[schema.label_before_review].where(is_reviewed, given).mask(is_verified, "")
            labels["ratings"] = [(("", label),) if label else () for label in votes]
        return labels.assign(verified=is_verified | (is_reviewed & is_labelled))
    given = given.where(is_verified, "")
    if schema.reviewed_label:
        given = rated[schema.reviewed_label].where(is_reviewed, given)
    return labels.assign(**{labels.columns[0]: given}, verified=given != "")


def get_majority_label(ratings: Ratings) -> str:
    """Return the most frequent label; in a tie, the earliest."""
    return Counter(label for _, label in ratings).most_common(1)[0][0] if ratings else ""


def _is_tie(ratings: Ratings) -> bool:
    counts = [count for _, count in Counter(label for _, label in ratings).most_common(2)]
    return len(counts) == 2 and counts[0] == counts[1]


def apply_majority_vote(rows: pd.DataFrame, given: str, notes: list[str]) -> pd.DataFrame:
    """Fill the blanks in the column ``given`` by majority, and drop the ratings whose class no image then has."""
    rows[given] = rows[given].where(rows["verified"] | (rows[given] != ""), rows["ratings"].map(get_majority_label))
    if tie_count := (rows["ratings"].map(_is_tie) & ~rows["verified"]).sum():
        notes.append(f"The raters of {tie_count:,} images tie; the first rater's label is their given label.")
    classes = {*rows["label"], *rows[given]}
    if unused := sorted({label for ratings in rows["ratings"] for rater, label in ratings if rater} - classes):
        notes.append(f"Ratings that are no image's label are left out: {', '.join(unused[:12])}.")
    return rows.assign(ratings=[tuple(pair for pair in ratings if pair[1] in classes) for ratings in rows["ratings"]])


def merge_rating_rows(rows: pd.DataFrame, given: str) -> tuple[pd.DataFrame, RowErrors]:
    """Merge a row for each rating into a row for each image. The column ``given`` holds only verified labels."""
    errors = RowErrors()
    image_ids = pd.Series(pd.factorize(rows["file"])[0], rows.index)
    ratings_by_image: list[dict[str, str]] = [{} for _ in range(image_ids.max() + 1)]
    for line, image_id, ratings in zip(rows.index, image_ids, rows["ratings"], strict=True):
        for rater, label in ratings:
            if ratings_by_image[image_id].setdefault(rater, label) != label:
                errors.append((line, f"{rater!r} has given this image another label on an earlier line"))
    merged = rows[~image_ids.duplicated()]
    for name in rows.columns.intersection(["label", "given_label", "group", "split"]):
        first_values = rows[name].mask(rows[name] == "").groupby(image_ids).transform("first").fillna("")
        role = {"label": "true label", given: "verified label"}.get(name, name)
        differing = rows.index[(rows[name] != "") & (rows[name] != first_values)]
        errors += [(line, f"the {role} differs from that on an earlier line of this image") for line in differing]
        merged[name] = first_values.astype(str)
    ordered = [tuple(sorted(ratings.items())) for ratings in ratings_by_image]  # so that row order breaks no tie
    return merged.assign(verified=merged[given] != "", ratings=ordered), errors
