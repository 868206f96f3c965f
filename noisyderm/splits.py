"""Stratified group splits: each group stays in one split, and each split keeps the class proportions."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csc_array
from scipy.sparse.csgraph import connected_components

from noisyderm.errors import raise_if_any

type Labels = pd.Series | np.ndarray  # a class for each row, or multi-hot rows

_LEAKAGE_HINT = 'Move them to one split or, with a table, pass --data.split_column "" to generate the split.'
_PATTERNS = {
    "train": "train(ing)?|entrenamiento|trein(ament)?o|apprentissage|entra[iî]nement|addestramento|обучение|训练集?",
    "val": "val(id(ation|aci[oó]n|a[cç][aã]o|ierung|azione)?)?|dev|eval(uation)?|валидация|验证集?",
    "test": "test(ing|e)?|hold_?out|prueba|тест|测试集?",
}
_AFFIX = "(set|data|images?|imgs?|split|input|labels?|seg|[0-9]|_)*"


def parse_split_name(text: str) -> str:
    """Return the split that a name such as ``Training set`` or ``val2017`` denotes, or "" if there is none."""
    name = re.sub(r"[\s.-]+", "_", text.casefold())[:40]
    return next((split for split, stem in _PATTERNS.items() if re.fullmatch(f"{_AFFIX}({stem}){_AFFIX}", name)), "")


def _search_split_name(name: str) -> str:
    """Return the only split among the words of a name such as ``ISIC-2017_Test_v2_Data`` or ``trainval``, or ""."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold().replace("trainval", "train"))
    splits = set(map(parse_split_name, words)) - {""}
    return splits.pop() if len(splits) == 1 else ""


def find_split_directories(paths: Sequence[Sequence[str]]) -> tuple[int, dict[str, str]]:
    """Return the first level of ``paths`` whose directories name splits (-1 if none), and the split of each."""
    for level in range(max(map(len, paths), default=0)):
        names = {parts[level] for parts in paths if len(parts) > level}
        named = {name: parse_split_name(name) for name in names}
        mentioned = {name: _search_split_name(name) for name in names}
        if "" not in mentioned.values() and len(set(mentioned.values())) > 1:
            return level, mentioned
        if "" not in named.values() or len(set(named.values())) > 2:  # a single "train" may be a class
            return level, named
    return -1, {}


def merge_groups(groups: pd.Series, link: pd.Series) -> np.ndarray:
    """Merge groups whose images share a value of ``link``."""
    indices = np.arange(len(groups))
    return merge_group_pairs(groups, indices, pd.Series(indices).groupby(link.to_numpy()).transform("first").to_numpy())


def merge_group_pairs(groups: pd.Series, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Merge the groups at each pair of row indices; a merged group takes the first of its names."""
    codes, names = pd.factorize(groups, sort=True)
    edges = coo_array((np.ones(len(first)), (codes[first], codes[second])), shape=(len(names),) * 2)
    component = connected_components(edges, directed=False)[1]
    first_of_component = np.unique(component, return_index=True)[1]
    return np.asarray(names)[first_of_component[component[codes]]]


def _count_classes(labels: Labels, group_codes: np.ndarray) -> csc_array:
    """Count rows by group and class, sparsely. Multi-label rows without any class form an extra class."""
    if labels.ndim == 2:
        rows, class_codes = np.nonzero(np.column_stack([labels, ~np.any(labels, axis=1)]))
    else:
        rows = np.arange(len(labels))
        class_codes = pd.factorize(np.asarray(labels), sort=True)[0]
        class_codes[class_codes < 0] = class_codes.max()  # missing labels count toward the last class
    return csc_array((np.ones(len(rows)), (group_codes[rows], class_codes)))


def _get_column(counts: csc_array, column: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices and the values of a column's non-zero entries."""
    entries = slice(*counts.indptr[column : column + 2])
    return counts.indices[entries], counts.data[entries]


def assign_partitions(labels: Labels, groups: pd.Series, fractions: Sequence[float], seed: int) -> np.ndarray:
    """Assign each row a partition, so that partition ``i`` has about ``fractions[i]`` of every class.

    scikit-learn's StratifiedGroupKFold does this for equal partitions only, and takes seconds.
    """
    group_codes = pd.factorize(groups, sort=True)[0]
    counts = _count_classes(labels, group_codes)
    shuffle_ranks = np.argsort(np.random.default_rng(seed).permutation(counts.shape[0]))
    partitions = np.full(counts.shape[0], -1)
    # Each group is assigned with its rarest class. Rare classes go first, and the later ones fill the remainder.
    for label in np.argsort(counts.sum(0), kind="stable"):
        members, sizes = _get_column(counts, label)
        unassigned = np.flatnonzero(partitions[members] < 0)
        if len(unassigned):
            ranks: np.ndarray = shuffle_ranks[members[unassigned]]  # nested in the next line, it takes mypy minutes
            unassigned = unassigned[ranks.argsort()]
            assigned_counts = np.bincount(partitions[members] + 1, sizes, len(fractions) + 1)[1:]
            capacity = np.maximum(np.asarray(fractions) * sizes.sum() - assigned_counts, 0)
            midpoints = (sizes[unassigned].cumsum() - sizes[unassigned] / 2) / sizes[unassigned].sum()
            partitions[members[unassigned]] = np.searchsorted(capacity.cumsum() / capacity.sum(), midpoints)
    return partitions[group_codes]


def _select_holdout(labels: Labels, groups: pd.Series, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of about ``fraction`` of the rows; with few groups, keep it non-empty and each class trained."""
    codes = pd.factorize(groups, sort=True)[0]
    counts = _count_classes(labels, codes)
    sizes = np.bincount(codes)
    is_held = np.bincount(codes, assign_partitions(labels, groups, [1 - fraction, fraction], seed) == 1) > 0
    for label in range(counts.shape[1]) if labels.ndim == 1 else ():  # a rare multi-label class may be held out
        members, member_counts = _get_column(counts, label)
        if is_held[members].all():
            is_held[members[member_counts.argmax()]] = False
    if is_held.all():
        is_held[sizes.argmax()] = False
    if not is_held.any():
        counts_by_group = counts.T.tocsc()
        train_counts = counts.sum(0)
        is_covered = np.zeros(counts.shape[1], bool)
        shuffled = np.random.default_rng(seed).permutation(len(sizes))
        for group in shuffled[np.argsort(sizes[shuffled], kind="stable")]:  # the smallest group of each class
            classes, class_counts = _get_column(counts_by_group, group)
            is_eligible = (train_counts[classes] > class_counts).all() and not is_covered[classes].all()
            if is_eligible and sizes[is_held].sum() < fraction * len(codes):
                is_held[group] = is_covered[classes] = True
                train_counts[classes] -= class_counts
    return is_held[codes]


def complete_split(rows: pd.DataFrame, strata: Labels, fractions: Mapping[str, float], seed: int) -> pd.Series:
    """Hold out, by group, each split of ``fractions``, in order, that is absent from ``rows["split"]``."""
    split = rows["split"].replace("", "train")
    for name, fraction in fractions.items():
        is_train = (split == "train").to_numpy()
        if is_train.any() and not (split == name).any():
            groups = rows["group"][is_train]
            split.loc[groups.index[_select_holdout(strata[is_train], groups, fraction, seed)]] = name
    return split


def check_split_leakage(table: pd.DataFrame, subject: str = "Groups, or identical files,", hint: str = "") -> None:
    """Raise if the split that came with the data puts one group, or identical files, in more than one split."""
    split = table["split"].replace("", "train")
    leaking = table.assign(split=split)[split.groupby(table["group"]).transform("nunique") > 1]
    errors = [", ".join(rows["image"] + " (" + rows["split"] + ")") for _, rows in leaking.groupby("group")]
    raise_if_any(errors, f"{subject} on two sides of the given split", f"{_LEAKAGE_HINT} {hint}")
