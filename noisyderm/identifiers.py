"""Distinguishing identifiers of patients from metadata, by their content.

A candidate scores points for the shape of its values and for the way in which they repeat. Its name moves the score
by a few points, which decides where the content fits both readings.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import chi2, poisson

from noisyderm.splits import merge_group_pairs

_MAX_GROUP_FRACTION = 0.25  # a more frequent value is a category
_MAX_AGE = 120  # also bounds the range of heights, years and percentages
_SAMPLE_SIZE = 1000

_YEAR = r"(?:19|20)\d\d"
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
COMPACT_DATE = rf"{_YEAR}(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
DATE = rf"(?:{_YEAR}[-./_:年]{_DAY}[-./_:月]{_DAY}|{_DAY}[-./_]{_DAY}[-./_]{_YEAR})"
_MEASUREMENT = re.compile(
    rf"{DATE}(?!\d).*|{COMPACT_DATE}(?:\D.*|\d{{6}})?|{_DAY}([-./]){_DAY}\1\d\d(?: .*)?|{_YEAR}[-/](?:0[1-9]|1[0-2])"
    rf"|(?:{_DAY}\W+)?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W+\d+(?:\W+\d+)?|\d+:\d\d.*"  # times
    rf"|{_DAY}\W+\D{{3,16}}{_YEAR}\D*|\D{{3,12}} {_DAY},? {_YEAR}"  # dates in other languages
    r"|1\d\d/[4-9]\d|[A-OQ-Z]\d\d\.\d\d?"  # blood pressures and ICD-10 codes
    r"|[-+<>~]? ?\d*[.,]\d+(?:e[-+]?\d+)? ?\D{0,6}|[-+<>~] ?\d+\D{0,6}|\d+"  # decimals and signed numbers
    r"|\d{1,3} ?[^\d.,]{1,7}|[\d.,]+ ?[x×*] ?[\d.,]+.*|\d?[05] ?[-–] ?\d?\d\D*",  # units, dimensions and ranges
    re.IGNORECASE,
)
_LIST_OR_LINK = re.compile(r"[|;\[]|\d, ?\w|://|10\.\d{4}/")
_INTEGER = re.compile(r"(?:0|[1-9]\d{0,17})(?:\.0+)?")

_NUMBER_WORD = r"(?:id|identifier|no|nr|num\w*|code|#|№)"
_PERSON_NAME = re.compile(
    rf"(?:{_NUMBER_WORD} )?(?:p|pt|pat|pa[tcz]ient\w{{0,2}}|person|sub|subj|subject|case|proband|volunteer)"
    rf"(?: ?{_NUMBER_WORD})?|hospital (?:no|num\w*)"
)
_IDENTIFIER_NAME = re.compile(rf"(?<!\w){_NUMBER_WORD}(?!\w)")
_METADATA_NAME = re.compile(
    r"\b(?:age|date|time|day|year|size|width|height|weight|area|pixel|score|count|site|locali[sz]ation|location|region"
    r"|device|camera|scanner|model|hospital|clinic|cent(?:er|re)|institution|source|city|country|zip|postcode|doctor"
    r"|rater|reader|annotator|worker|label|class|category|diagnosis|dx|icd|note|comment|fold|batch|part|shard"
    r"|follow up|slice|frame)s?\b"
)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A column, or a part of the paths, that may identify patients."""

    name: str  # a header, or the word before a number in a path
    values: pd.Series  # for each image; "" for none
    prior: int = 0  # points for the position in a path; 0 for a column


def is_person_name(name: str) -> bool:
    return bool(_PERSON_NAME.fullmatch(_split_words(name)))


def _split_words(name: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+|[#№]", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _score_name(name: str) -> int:
    if is_person_name(name):
        return 4
    words = _split_words(name)
    return -3 if _METADATA_NAME.search(words) else int(bool(_IDENTIFIER_NAME.search(words)))


def sample_evenly(values: pd.Series) -> pd.Series:
    """Return evenly spaced ``values`` as objects, to which Python's Unicode-aware regular expressions apply."""
    return values.iloc[:: len(values) // _SAMPLE_SIZE + 1].astype(object)


def _classify_shape(distinct: pd.Series) -> str:
    """Return "integer", "code" or "words" for the ``distinct`` values; "" for dates, measurements and free text."""
    if distinct.str.fullmatch(_INTEGER).mean() > 0.8 and distinct.str.fullmatch(COMPACT_DATE).mean() < 0.9:
        return "integer"
    if distinct.str.fullmatch(r"\d+").mean() > 0.8 and distinct.str.fullmatch(COMPACT_DATE).mean() < 0.9:
        return "code"  # padded with zeros
    is_prose = (distinct.str.count(" ") > 3) | distinct.str.contains(_LIST_OR_LINK)
    if distinct.str.fullmatch(_MEASUREMENT).mean() >= 0.9 or is_prose.mean() > 0.1:
        return ""
    return "code" if distinct.str.contains(r"\d").mean() > 0.8 else "words"


def _score_text(distinct: pd.Series, shape: str) -> int:
    """Score codes by whether they follow one template, and words by whether they are written as personal names."""
    lengths = distinct.str.len()
    is_hash = lengths.min() >= 6 and lengths.nunique() == 1 and not distinct.str.contains(" ").any()
    if shape == "words":
        is_name = (distinct.str.istitle() | distinct.str.isupper()) & distinct.str.contains(r"\w[ ,.^_]+\w")
        is_name |= distinct.str.fullmatch("[\u4e00-\u9fff\uac00-\ud7af]{2,4}|[A-Z]{2,4}")
        return 2 if is_hash else int(is_name.mean() > 0.8)
    templates = distinct.str.replace(r"\d+", "0", regex=True)
    if (is_hash and templates.nunique() > len(distinct) / 2) or distinct.str.contains(r"\d{4}").mean() > 0.8:
        return 4
    return 2 if templates.value_counts().iloc[0] > 0.8 * len(distinct) else 1


def _has_even_sizes(sizes: np.ndarray) -> bool:
    """Return whether ``sizes`` vary much less than the counts of random draws do."""
    dispersion = sizes.var() / sizes.mean()
    return sizes.mean() >= 1.9 and dispersion < 1 / 3 and chi2.cdf(dispersion * len(sizes), len(sizes) - 1) < 1e-4


def _score_integers(numbers: np.ndarray, sizes: np.ndarray, may_be_measured: bool) -> int:
    """Score the ascending ``numbers``, which occur ``sizes`` times, by how they differ from a measured quantity."""
    step = np.gcd.reduce(np.diff(numbers))
    if step % 60 == 0:  # Unix times
        return -4
    steps = (numbers - numbers[0]) // step
    gap_count = steps[-1] + 1 - len(steps)
    is_dense = gap_count <= len(steps) / 10
    is_counter = (sizes == 1).sum() >= max(5 * (gap_count + 1), len(sizes) / 4)  # random draws would leave gaps
    if is_dense and step <= 10 and (numbers[0] % 100 <= 1 or numbers[-1] > 2 * _MAX_AGE):
        return 2 if is_counter else 1
    if is_counter or (not gap_count and _has_even_sizes(sizes)):
        return int(is_counter)
    spread = np.ptp(np.quantile(steps, [0.05, 0.95]))
    if spread <= _MAX_AGE and numbers[0] < 10_000:
        return (-1 if is_dense else -2) if may_be_measured else 0
    if may_be_measured and (numbers % 4 == 0).mean() > 0.7 and not is_dense:  # image dimensions
        return -2
    # A measured quantity takes the same value twice about as often as it takes two neighbouring values.
    window = max(1, int(spread) // 10)
    totals = sizes.cumsum()
    expected = (sizes @ (totals[steps.searchsorted(steps + window, "right") - 1] - totals) + 1) / (2 * window)
    actual = sizes @ (sizes - 1) // 2
    has_excess = actual > 2 * expected and poisson.sf(actual - 1, expected) < 0.01
    has_deficit = actual < expected / 2 and poisson.cdf(actual, expected) < 0.001
    return 2 if has_excess or has_deficit else 0


def _find_repeats(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs of successive occurrences of each code."""
    order = np.argsort(codes, kind="stable")
    is_repeat = np.diff(codes[order]) == 0
    return order[:-1][is_repeat], order[1:][is_repeat]


def compare_label_agreement(values: pd.Series, labels: pd.Series) -> int:
    """Return 1 or -1 if images with equal ``values`` share a label more or less often than by chance; else 0."""
    label_codes = pd.factorize(labels[values != ""])[0]
    codes = pd.factorize(values[values != ""])[0]
    sizes = np.bincount(codes)
    joint_sizes = np.unique(codes * len(codes) + label_codes, return_counts=True)[1]
    if not (repeat_count := len(codes) - len(sizes)):
        return 0
    agreement = joint_sizes @ (joint_sizes - 1) / (sizes @ (sizes - 1))
    chance = ((np.bincount(label_codes) / len(codes)) ** 2).sum()
    margin = max(2.5 * (chance * (1 - chance) / repeat_count) ** 0.5, 0.1 * min(chance, 1 - chance))
    return int(agreement > chance + margin) - int(agreement < chance - margin)


def _has_constant_attribute(attributes: pd.DataFrame, rows: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether a column is constant within each code, as sex is, but differs between successive codes."""
    first, second = (rows[indices[:: len(indices) // _SAMPLE_SIZE + 1]] for indices in _find_repeats(codes))
    representatives = rows[np.unique(codes, return_index=True)[1][:_SAMPLE_SIZE]]
    is_constant = (attributes.iloc[first].to_numpy() == attributes.iloc[second].to_numpy()).mean(0) >= 0.95
    for _, column in attributes.iloc[representatives].loc[:, is_constant].items():
        chance = (column.value_counts(normalize=True) ** 2).sum()
        change_count = (column != column.shift()).sum()  # few if the column is derived, as an age group is
        if chance ** len(first) < 0.001 and change_count > column.nunique() + 2:
            return True
    return False


def _is_class_name(codes: np.ndarray, labels: pd.Series) -> bool:
    """Return whether ``codes`` and ``labels`` correspond one to one, but for label noise."""
    label_codes, classes = pd.factorize(labels)
    if len(classes) > 1.1 * (codes.max() + 1) or len(classes) < 0.9 * (codes.max() + 1) or "|" in "".join(classes):
        return False
    joint_sizes = pd.Series(codes * len(classes) + label_codes).value_counts()
    return joint_sizes.iloc[: len(classes)].sum() > len(codes) / 2


def _is_crossing(codes: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether ``codes`` often differ within a group; the images of one lesion have one patient."""
    first, second = _find_repeats(groups)
    return (codes[first] != codes[second]).sum() > max(1, len(first) / 5)


def _score_candidate(candidate: Candidate, groups: np.ndarray, labels: pd.Series, attributes: pd.DataFrame) -> float:
    """Score how much ``candidate`` resembles a patient ID that joins some of ``groups``."""
    sample = sample_evenly(candidate.values).drop_duplicates()
    if (sample != "").sum() > 20 and not _classify_shape(sample[sample != ""]):  # saves a pass over a large table
        return -np.inf
    name_score = _score_name(candidate.name)
    min_value_count = 4 if name_score > 1 else max(8, len(groups) ** 0.5 / 10)
    codes, uniques = pd.factorize(candidate.values)
    distinct = pd.Series(uniques, dtype=object)
    distinct = distinct[~distinct.isin(["", "0", "0.0", "-1", "-1.0"])]
    sample = sample_evenly(distinct)
    if not min_value_count <= len(distinct) < len(codes) or not (shape := _classify_shape(sample)):
        return -np.inf
    if shape == "words" and sample.str.casefold().isin([name.casefold() for name in labels.unique()]).mean() > 0.5:
        return -np.inf
    if shape == "integer":
        numbers = pd.to_numeric(distinct[distinct.str.fullmatch(_INTEGER)].str.split(".").str[0])
        keys = numbers.rank(method="dense")
    else:  # among codes, a word is a placeholder
        keys = (distinct[distinct.str.contains(r"\d")] if shape == "code" else distinct).index.to_series()
    codes = keys.reindex(range(len(uniques)), fill_value=-1).to_numpy(int)[codes]
    rows = np.flatnonzero(codes >= 0)
    is_crossing = _is_crossing(codes[rows], groups[rows])
    rows = rows[~pd.Series(groups[rows] * len(groups) + codes[rows]).duplicated().to_numpy()]  # a group counts once
    codes, sizes = np.unique(codes[rows], return_inverse=True, return_counts=True)[1:]
    if not min_value_count <= len(sizes) < len(rows) or _is_class_name(codes, labels.iloc[rows]):
        return -np.inf
    may_have_placeholder = len(sizes) >= 15 and (shape == "code" or name_score > 1)
    if np.sort(sizes)[-1 - may_have_placeholder] > max(_MAX_GROUP_FRACTION, 2 / len(sizes)) * len(rows):
        return -np.inf

    score = name_score + candidate.prior - 3 * is_crossing
    has_even_sizes = sizes.mean() <= max(20, len(sizes)) and _has_even_sizes(sizes)
    score -= len(sizes) < 15
    if not has_even_sizes:  # few values for so many rows
        score -= (len(sizes) ** 2 < len(rows)) + (4 * len(sizes) ** 2 < len(rows))
    if shape == "integer":
        score += _score_integers(np.unique(numbers), sizes, name_score <= 0 and not candidate.prior)
    else:
        score += _score_text(sample, shape) + (len(sizes) > max(15, len(rows) / 3))
    if shape != "words":  # a finer diagnosis determines the label too
        attributes = attributes.assign(**{"": labels})
    # A category has none of these properties, unless the table is sorted by it.
    is_adjacent = not candidate.prior and (np.diff(codes) == 0).sum() > 0.8 * (len(rows) - len(sizes))
    evidence = sum([has_even_sizes, is_adjacent, _has_constant_attribute(attributes, rows, codes)])
    return score + evidence if evidence or len(sizes) > 15 or candidate.prior or name_score > 1 else -np.inf


def select_identifiers(
    candidates: Iterable[Candidate], groups: pd.Series, labels: pd.Series, attributes: pd.DataFrame, min_score: int = 2
) -> list[Candidate]:
    """Return the ``candidates`` that resemble patient IDs and join some of ``groups``, the most probable first.

    All arguments have a row for each image. ``groups`` is "" where unknown, and ``attributes`` holds any metadata.
    """
    codes = np.where(groups == "", np.arange(len(groups)), pd.factorize(groups)[0] + len(groups))
    scored = [
        (score, candidate)
        for candidate in candidates
        if (score := _score_candidate(candidate, codes, labels, attributes)) >= min_score
    ]
    scored.sort(key=lambda pair: -pair[0])
    selected: list[Candidate] = []
    for score, candidate in scored:
        rows = np.flatnonzero((candidate.values != "") & candidate.values.duplicated(keep=False))
        value_codes = pd.factorize(candidate.values.iloc[rows])[0]
        first, second = (rows[indices] for indices in _find_repeats(value_codes))
        is_outscored = score < scored[0][0] - (0 if candidate.prior else 1)
        if (codes[first] != codes[second]).any() and not (is_outscored and _is_crossing(value_codes, codes[rows])):
            selected.append(candidate)
            codes = merge_group_pairs(pd.Series(codes), first, second)
    return selected


def join_groups(groups: pd.Series, values: pd.Series) -> pd.Series:
    """Merge the ``groups`` that share one of ``values``. In both, "" is unknown."""
    groups = groups.where(groups != "", values)
    rows = np.flatnonzero(values != "")
    first, second = (rows[indices] for indices in _find_repeats(pd.factorize(values.iloc[rows])[0]))
    return pd.Series(merge_group_pairs(groups, first, second), groups.index, dtype=str)


def find_conflict(groups: pd.Series, values: pd.Series, splits: pd.Series) -> str:
    """Return why the images with equal ``values`` cannot be kept in one split; "" if they can."""
    is_known = values != ""
    split_counts = splits[is_known].replace("", "train").groupby(values[is_known]).nunique()
    if len(cut := split_counts.index[split_counts > 1]):
        return f"the given split separates the images of {len(cut):,} of them, such as {cut[0]!r}"
    joined = join_groups(groups, values)
    if joined[joined != ""].value_counts().max() > len(joined) / 2:
        return "keeping each of them together puts most images in one group"
    return ""
