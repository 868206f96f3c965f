"""The array functions of multi-label data: split, noise, estimation and intervals."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from datamodules import MissingLabels, SinglePositive
from noisyderm.estimation.missing_labels import estimate_missing_probs
from noisyderm.splits import assign_partitions
from noisyderm.statistics.intervals import bootstrap_metrics, compute_percentile_interval, draw_bootstrap_weights


@given(st.integers(0, 10**6))
def test_split_keeps_groups_whole_and_stratifies_classes(seed):
    rng = np.random.default_rng(seed)
    labels = rng.random((2000, 12)) < np.geomspace(0.01, 0.5, 12)
    groups = pd.Series(rng.integers(1500, size=2000))
    parts = assign_partitions(labels, groups, [0.8, 0.2], seed)
    assert pd.Series(parts).groupby(groups).nunique().max() == 1
    deviations = np.abs(labels[parts == 1].sum(0) - 0.2 * labels.sum(0))
    assert (
        deviations[:9].max() <= 2.5 and (deviations / labels.sum(0))[9:].max() < 0.025
    )  # the rare classes are assigned first


@given(st.floats(0, 1), st.integers(0, 100))
def test_noise_only_removes_labels(rate, seed):
    rng = np.random.default_rng(seed)
    labels = (rng.random((4000, 3)) < 0.5).astype(np.int8)
    drawn, exact, single = (
        noise.corrupt(labels, "abc", None, rng)
        for noise in (MissingLabels(rate), MissingLabels(rate, True), SinglePositive())
    )
    assert all((kept <= labels).all() for kept in (drawn, exact, single))
    assert drawn.sum() / labels.sum() == pytest.approx(1 - rate, abs=0.03)
    assert (labels - exact).sum(0) == pytest.approx(rate * labels.sum(0), abs=0.501)
    assert np.array_equal(single.sum(1), labels.any(1))
    assert single[labels.all(1)].mean(0) == pytest.approx([1 / 3] * 3, abs=0.08)


def test_missing_rate_is_recovered_from_uncalibrated_scores():
    torch.manual_seed(0)
    logits = 4 * torch.randn(20_000, 3) - 2
    present = torch.rand(20_000, 3) < logits.sigmoid()
    kept = torch.tensor([0.3, 0.6, 0.95])
    labelled = present & (torch.rand(20_000, 3) < kept)
    scores = estimate_missing_probs((logits / 2 + 1).sigmoid(), labelled)
    torch.testing.assert_close(scores.sum(0) / present.sum(0), 1 - kept, atol=0.04, rtol=0)


def test_bootstrap_intervals_match_scikit_learn(monkeypatch):
    rng = np.random.default_rng(0)
    truth = rng.random((90, 3)) < 0.4
    groups = [str(row // 3) for row in range(90)]
    scores = (0.3 * truth + 0.7 * rng.random((90, 3))).round(1)  # with ties
    weights = draw_bootstrap_weights(tuple(groups))[:, :50]
    monkeypatch.setattr("noisyderm.statistics.intervals.draw_bootstrap_weights", lambda _: weights)
    expected = {
        "mean_average_precision": [metrics.average_precision_score(truth, scores, sample_weight=w) for w in weights.T],
        "f1_macro": [metrics.f1_score(truth, scores > 0.5, average="macro", sample_weight=w) for w in weights.T],
    }
    for name, values in expected.items():
        assert compute_percentile_interval(bootstrap_metrics(scores, truth, groups)[name].values) == pytest.approx(
            np.percentile(values, [2.5, 97.5]), abs=1e-5
        )
