import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CLASSES

from datamodules import (
    AsymmetricNoise,
    InputError,
    InstanceNoise,
    ISIC2018DataModule,
    MatrixNoise,
    SymmetricNoise,
    WeakClassifierNoise,
)
from noisyderm.splits import assign_partitions, complete_split, merge_groups

LABELS = np.arange(70_000) % 7


def compute_realized_matrix(noise, labels=LABELS, pixels=None):
    given_labels = noise.corrupt(labels, CLASSES, lambda: pixels, np.random.default_rng(0))
    return pd.crosstab(labels, given_labels, normalize="index").reindex(columns=range(7), fill_value=0).to_numpy()


def test_symmetric_noise_is_uniform_over_other_classes():
    np.testing.assert_allclose(compute_realized_matrix(SymmetricNoise(0.6)), 0.1 + 0.3 * np.eye(7), atol=0.015)


def test_default_asymmetric_pairs():
    expected = [  # MEL NV BCC AKIEC BKL DF VASC
        [6, 4, 0, 0, 0, 0, 0],
        [4, 6, 0, 0, 0, 0, 0],
        [0, 0, 6, 0, 4, 0, 0],
        [0, 0, 0, 6, 0, 4, 0],
        [0, 0, 4, 0, 6, 0, 0],
        [0, 0, 0, 2, 0, 6, 2],
        [0, 0, 0, 0, 0, 4, 6],
    ]
    np.testing.assert_allclose(compute_realized_matrix(AsymmetricNoise(0.4)) * 10, expected, atol=0.15)
    assert (compute_realized_matrix(AsymmetricNoise(0.4))[np.equal(expected, 0)] == 0).all()


@pytest.mark.parametrize(
    "noise", [AsymmetricNoise(0.25, {"mel": "DF"}, exact=True), MatrixNoise({"MEL": {"DF": 0.25}}, exact=True)]
)
def test_mapping_is_directed_and_exact(noise):
    expected = np.eye(7)
    expected[0, [0, 5]] = 0.75, 0.25
    np.testing.assert_array_equal(compute_realized_matrix(noise), expected)


@given(st.floats(0, 1), st.integers(1, 60))
def test_exact_noise_flips_rounded_fraction_per_class(rate, size):
    flipped = (1 - compute_realized_matrix(SymmetricNoise(rate, exact=True), LABELS[: 7 * size]).diagonal()) * size
    assert np.abs(flipped - rate * size).max() <= 0.5 + 1e-6


def test_instance_noise_matches_rate_and_depends_on_image():
    prototypes = np.random.default_rng(1).integers(256, size=(5, 300))
    prototype_indices = np.arange(len(LABELS)) % 5
    given_labels = InstanceNoise(0.4).corrupt(
        LABELS, CLASSES, lambda: prototypes[prototype_indices], np.random.default_rng(0)
    )
    is_flipped = given_labels != LABELS
    assert is_flipped.mean() == pytest.approx(0.4, abs=0.01)
    by_prototype = pd.crosstab(
        [LABELS[is_flipped], prototype_indices[is_flipped]], given_labels[is_flipped], normalize="index"
    )
    assert by_prototype.max(axis=1).mean() > 0.6  # 1/6 if the image did not matter
    assert by_prototype.idxmax(axis=1).groupby(level=0).nunique().min() > 1


def test_matrix_row_sum_over_one_is_rejected():
    with pytest.raises(InputError, match=r"MEL sums to 1\.2"):
        compute_realized_matrix(MatrixNoise({"MEL": {"NV": 0.6, "DF": 0.6}}))


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3)), min_size=1, max_size=200),
    st.floats(0.05, 0.5),
    st.integers(0, 99),
)
def test_partitions_keep_groups_and_class_proportions(lesions, fraction, seed):
    rows = pd.DataFrame(
        [(label, group) for group, (label, size) in enumerate(lesions) for _ in range(size)], columns=["label", "group"]
    )
    rows["partition"] = assign_partitions(rows["label"], rows["group"], [1 - fraction, fraction], seed)
    assert rows.groupby("group")["partition"].nunique().max() == 1
    by_class = rows.groupby("label")["partition"]
    assert (by_class.sum() - fraction * by_class.size()).abs().max() <= 1.5 + 1e-9  # half of the largest group


def test_multi_class_groups_are_stratified():
    rng = np.random.default_rng(0)
    labels = pd.Series(rng.choice(3, 6000, p=[0.9, 0.08, 0.02]))
    patients = pd.Series(rng.integers(600, size=6000))
    partitions = pd.Series(assign_partitions(labels, patients, [0.8, 0.2], 0))
    assert partitions.groupby(patients).nunique().max() == 1
    np.testing.assert_allclose(partitions.groupby(labels).mean(), 0.2, atol=0.02)


def test_merge_groups_is_transitive():
    merged = merge_groups(pd.Series(["c", "b", "b", "a", "d"]), pd.Series([1, 1, 2, 2, 3]))
    assert merged.tolist() == ["a", "a", "a", "a", "d"]


def test_seed_changes_noise_but_not_split(isic):
    def build_table(**options):
        return ISIC2018DataModule(str(isic), noise=SymmetricNoise(0.5), val_fraction=0.3, **options).table

    first = build_table(seed=0)
    flipped = (first["given"] != first["original"]).groupby(first["split"]).mean()
    assert flipped["test"] == 0 and flipped["train"] > 0.3 and flipped["val"] > 0.3
    assert first["given"].equals(build_table(seed=0, batch_size=3)["given"])
    assert first["split"].equals(build_table(seed=1)["split"]) and not first["given"].equals(
        build_table(seed=1)["given"]
    )
    assert not first["split"].equals(build_table(split_seed=1)["split"])
    clean = build_table(clean_validation=True)
    assert clean["given"].equals(first["given"].where(first["split"] != "val", first["original"]))


def test_weak_classifier_matches_rate_and_flips_to_similar_class():
    rng = np.random.default_rng(0)
    labels = np.arange(3000) % 3
    brightness = 60 * labels + rng.normal(60, 25, len(labels))  # class 1 lies between the others
    pixels = np.repeat(brightness.clip(0, 255).astype(np.uint8)[:, None], 32 * 32 * 3, 1)
    given_labels = WeakClassifierNoise(0.2).corrupt(labels, CLASSES[:3], lambda: pixels, rng)
    assert (given_labels != labels).mean() == pytest.approx(0.2, abs=0.02)
    darker, lighter = (brightness[(labels == 1) & (given_labels == other)].mean() for other in (0, 2))
    assert darker < 105 and lighter > 135  # both 120 if the image did not matter
    for rate in (0, 1):
        given_labels = WeakClassifierNoise(rate).corrupt(labels, CLASSES[:3], lambda: pixels, rng)
        assert (given_labels != labels).mean() == rate


@pytest.mark.parametrize(
    "build", [SymmetricNoise, InstanceNoise, WeakClassifierNoise, partial(AsymmetricNoise, exact=True)]
)
def test_per_group_assigns_one_label_per_group(isic, build):
    def get_train_rows(per_group):
        return ISIC2018DataModule(str(isic), noise=build(0.5, per_group=per_group), image_size=32).part("train")

    grouped = get_train_rows(True)
    ungrouped = get_train_rows(False)
    assert grouped.groupby("group")["given"].nunique().max() == 1 < ungrouped.groupby("group")["given"].nunique().max()
    assert (grouped["given"] != grouped["original"]).mean() == pytest.approx(0.5, abs=0.12)


def measure_peak_megabytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("noise", "expected"),
    [
        (InstanceNoise(0.4), [1, 1, 2, 0, 1, 2, 3, 1, 2, 0, 0, 2, 0, 3, 2, 2, 0, 2, 1, 1, 0, 3, 1, 2]),
        (WeakClassifierNoise(0.4), [0, 0, 1, 2, 1, 2, 0, 1, 2, 0, 1, 0, 0, 2, 2, 1, 1, 2, 1, 0, 0, 2, 1, 2]),
    ],
)
def test_instance_dependent_labels_match_release_0_5(noise, expected):
    pixels = np.random.default_rng(0).integers(256, size=(24, 3072))
    assert noise.corrupt(np.arange(24) % 3, list("abcd"), lambda: pixels, np.random.default_rng(0)).tolist() == expected


def test_instance_noise_allocates_one_projection_at_a_time():
    pixels = np.zeros((50, 3072), np.uint8)
    corrupt = partial(InstanceNoise(0.4).corrupt, np.arange(50), range(50), lambda: pixels, np.random.default_rng(0))
    corrupt()  # imports scipy.stats
    assert measure_peak_megabytes(corrupt) < 10  # all 50 projections take 61 MB


def test_splits_match_release_0_5():
    rng = np.random.default_rng(0)
    partitions = assign_partitions(rng.integers(3, size=24), pd.Series(rng.integers(16, size=24)), [0.5, 0.3, 0.2], 0)
    assert partitions.tolist() == [0, 1, 1, 0, 1, 2, 1, 0, 2, 1, 0, 1, 2, 2, 0, 0, 0, 0, 0, 2, 0, 0, 1, 0]
    table = pd.DataFrame({"group": list("aabcdeef"), "split": ""})  # so few groups that each fraction rounds to 0
    split = complete_split(table, np.array([0, 0, 0, 1, 1, 2, 2, 0]), {"test": 0.05, "val": 0.05}, 0)
    assert split.tolist() == ["train", "train", "train", "train", "test", "train", "train", "val"]


def test_split_memory_is_linear_in_row_count():
    table = pd.DataFrame({"group": np.arange(100_000), "split": "test"})
    table.loc[1:, "split"] = ""
    labels = np.arange(100_000) % 5000
    fractions = {"test": 0.2, "val": 0.2}
    assert measure_peak_megabytes(lambda: complete_split(table, labels, fractions, 0)) < 50  # dense counts take 4 GB
