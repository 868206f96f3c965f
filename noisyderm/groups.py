"""Groups from the images themselves: a repeating part of their paths, or the patient IDs of DICOM files."""

import re
from collections.abc import Iterator

import pandas as pd

from noisyderm.errors import InputError, raise_if_any
from noisyderm.identifiers import (
    COMPACT_DATE,
    DATE,
    Candidate,
    compare_label_agreement,
    find_conflict,
    is_person_name,
    join_groups,
    sample_evenly,
    select_identifiers,
)

_MAX_TOKENS = 6  # of a file name
_TOKEN = r"[^\W_]+"
_SEPARATOR = r"[\W_]+"
_TIME = r"(?:(?:[-_ T]| at )?\d\d[-_.:]?\d\d[-_.:]?\d{2,5})?"
_EXTENSION = re.compile(r"(?:\.rf\.[0-9A-Za-z]{16,})?\.\w+$")  # with Roboflow's hash
_PATTERN_HINT = (
    "Set --data.group_pattern to a regular expression that matches the patient in a path, such as 'patient[0-9]+',"
    ' or to "" if the paths name none'
)


def _extract_matches(texts: pd.Series, pattern: str | re.Pattern[str]) -> pd.Series:
    """Return the capture groups of each text's first match, or else the whole match; "" without a match."""
    matches = map(re.compile(pattern).search, texts.tolist())
    values = ["/".join(filter(None, match.groups() or [match[0]])) if match else "" for match in matches]
    return pd.Series(values, texts.index, dtype=object)


def _remove_dates(paths: pd.Series) -> pd.Series:
    sample = sample_evenly(paths)
    numbers = _extract_matches(sample, r"(?<!\d)(\d{8})(?:\d{6})?(?!\d)")
    has_compact_dates = numbers.str.fullmatch(COMPACT_DATE).sum() > 0.9 * (numbers != "").sum()
    pattern = rf"(?<!\d)(?:{DATE}|{COMPACT_DATE if has_compact_dates else DATE}){_TIME}(?!\d)"
    return paths.str.replace(pattern, "", regex=True) if sample.str.contains(pattern).any() else paths


def _remove_scheme_names(values: pd.Series) -> pd.Series:
    """Blank the constant prefixes of other naming schemes, such as IM and NORMAL2 among person1, person2, and so on."""
    sizes = values[values != ""].value_counts()
    if not (is_large := sizes > 8 * sizes.median()).any():
        return values
    templates = sizes.index.to_series().astype(object).str.replace(r"\d+", "0", regex=True)
    is_numbered = templates.map(templates.value_counts()) > 3
    return values.mask(values.isin(sizes.index[is_large & ~is_numbered]), "") if is_numbered.mean() > 0.5 else values


def _build_candidate(values: pd.Series, prior: int) -> Candidate:
    """Name ``values`` by the word that precedes the last number in most of them, such as "patient"."""
    words = _extract_matches(sample_evenly(values), r"([^\W\d_]+)[-_ ]?\d+$")[lambda word: word != ""]
    frequencies = words.value_counts(normalize=True)
    return Candidate(frequencies.index[0] if frequencies.max() > 0.8 else "", values, prior)


def _has_sparse_numbers(values: pd.Series) -> bool:
    """Return whether most ``values`` repeat although they skip most numbers, unlike running numbers."""
    numbers = pd.to_numeric(_extract_matches(values.drop_duplicates(), r"(\d{1,15})$"), errors="coerce")
    return 2 * numbers.count() < numbers.max() - numbers.min() and values.duplicated(keep=False).mean() > 0.5


def _generate_directory_candidates(directories: pd.Series, stems: pd.Series, labels: pd.Series) -> Iterator[Candidate]:
    codes, distinct = pd.factorize(directories)
    for level in range(max(directory.count("/") for directory in distinct)):
        names, prefixes = (
            _extract_matches(pd.Series(distinct), pattern).iloc[codes].set_axis(directories.index)
            for pattern in (f"^(?:[^/]*/){{{level}}}([^/]*)/", f"^((?:[^/]*/){{{level}}}[^/]*)/")
        )
        sample = zip(sample_evenly(names), sample_evenly(stems), strict=True)
        if all(stem.startswith(name) and stem[len(name) :][:1].isalnum() for name, stem in sample if name):
            continue  # shards, such as ab/abcdef.jpg
        candidate = _build_candidate(names, prior=2)
        has_equal_names = (names + "/" + stems)[names != ""].duplicated().mean() > 0.1
        if is_person_name(candidate.name) or compare_label_agreement(names, labels) >= has_equal_names:
            yield candidate
        else:  # numbered within each class
            yield _build_candidate(prefixes.where(names != "", ""), prior=1)


def _generate_name_candidates(directories: pd.Series, stems: pd.Series, rows: pd.DataFrame) -> Iterator[Candidate]:
    """Yield the leading tokens of the file names, and single tokens that the labels show to be no running numbers."""
    sample = sample_evenly(stems)
    token_count = min(int(sample.str.count(_TOKEN).max()), _MAX_TOKENS)
    prefixes = [rf"^((?:{_TOKEN}{_SEPARATOR}){{{index}}}{_TOKEN})" for index in range(token_count)]
    if sample.str.fullmatch(r"(?:\D*[-_ ])?[^\W\d_]*\d+(?:[^\W\d_]+\d{0,2})?").mean() > 0.9:
        prefixes.append(r"^\D*\d+")  # 10L and 10R
    tokens = [rf"^(?:{_TOKEN}{_SEPARATOR}){{{index}}}({_TOKEN})" for index in range(1, token_count)]
    names = rows["name"]
    has_one_scheme = True  # otherwise a token's position means nothing
    for pattern in prefixes + tokens:
        if _extract_matches(sample, pattern).nunique() < 4 or not (has_one_scheme or pattern in prefixes):
            continue
        matches = _extract_matches(stems, pattern)
        values = _remove_scheme_names(matches)
        has_one_scheme &= values is matches
        if not (repeat_count := values[values != ""].duplicated().sum()):
            continue
        candidate = _build_candidate(values, prior=2 if sample_evenly(values).str.contains(r"\d").mean() > 0.5 else 1)
        # Equal names in several directories, and numbers after a varying word, are usually running numbers.
        is_prefix = pattern in prefixes and names[values != ""].duplicated().sum() < repeat_count / 4
        by_split = (rows["split"] + values).where(values != "", "")
        min_agreement = 0 if is_prefix or _has_sparse_numbers(by_split[values != ""]) else 1
        has_agreement = compare_label_agreement(by_split, rows["label"]) >= min_agreement
        if has_agreement or (is_person_name(candidate.name) and len(candidate.name) > 1):
            yield candidate
        elif pattern in prefixes:
            values = (directories + values).where(values != "", "")
            if compare_label_agreement(values, rows["label"]) >= 0:
                yield _build_candidate(values, prior=1)


def _find_path_identifiers(rows: pd.DataFrame, paths: pd.Series) -> list[pd.Series]:
    rows = rows[["label", "group", "split"]].astype(object)
    paths = paths.astype(object).str.replace(_EXTENSION, "", regex=True)
    codes = pd.factorize(paths)[0]
    is_first = ~paths.duplicated()  # Roboflow's edits of one image count once
    paths = paths[is_first]
    rows = rows[is_first].assign(name=_extract_matches(paths, "[^/]*$"))
    directories = _remove_dates(_extract_matches(paths, "^.*/"))
    stems = _remove_dates(rows["name"]).str.lstrip("-_ .")

    def generate_candidates() -> Iterator[Candidate]:
        yield from _generate_directory_candidates(directories, stems, rows["label"])
        yield from _generate_name_candidates(directories, stems, rows)

    selected = select_identifiers(generate_candidates(), rows["group"], rows["label"], rows[[]])
    return [candidate.values.iloc[codes].set_axis(is_first.index) for candidate in selected]


def _match_group_pattern(paths: pd.Series, pattern: str) -> pd.Series:
    try:
        values = _extract_matches(paths, pattern)
    except re.error as error:
        raise InputError(f"group_pattern {pattern!r} is not a regular expression: {error}") from error
    hint = "To allow images without a patient, end the pattern with |$"
    unmatched = [path for path in paths[values == ""] if not re.search(pattern, path)]
    raise_if_any(unmatched, f"Paths that group_pattern {pattern!r} does not match", hint)
    return values


def infer_groups(
    rows: pd.DataFrame, paths: pd.Series, patient_ids: pd.Series, pattern: str | None, notes: list[str]
) -> pd.Series:
    """Return ``rows["group"]``, merged by the patients that the files name; "" for an image without a group.

    Args:
        rows: The ``label``, ``group`` and ``split`` of each image.
        paths: Relative to the root, with forward slashes.
        patient_ids: From the files' headers; "" for none.
        pattern: A regular expression for the patient in a path; "" for none, and ``None`` to infer it.
        notes: Receives a line for each source of groups.
    """
    groups = rows["group"]
    sources: list[tuple[str, pd.Series]] = []
    if pattern:
        sources.append((f"The matches of group_pattern {pattern!r}", _match_group_pattern(paths, pattern)))
    elif pattern is None:
        if patient_ids[patient_ids != ""].nunique() > 1:  # an anonymiser may give all files one ID
            sources.append(("The patient IDs of the DICOM files", patient_ids))
        sources += [("Repeating parts of the paths", values) for values in _find_path_identifiers(rows, paths)]
    for source, values in sources:
        repeated = values[(values != "") & values.duplicated()].unique()
        subject = f"{source} ({len(repeated):,} with several images: {', '.join([*repeated[:3], '...'])})"
        if conflict := find_conflict(groups, values, rows["split"]):
            raise InputError(f"{subject} seem to be patients, but {conflict}. {_PATTERN_HINT}")
        groups = join_groups(groups, ("file:" + values).where(values != "", ""))
        notes.append(f'{subject} are groups, each kept in one split; --data.group_pattern "" ignores them.')
    if (groups == "").all():
        notes.append("No patients are named, so images of one patient may fall on two sides of a split.")
    return groups
