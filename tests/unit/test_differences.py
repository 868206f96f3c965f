"""The report's confidence intervals, against known true values."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from noisyderm.statistics.differences import HIGHER, TOO_FEW, UNCLEAR, compute_difference
from noisyderm.statistics.intervals import (
    BootstrapDistribution,
    bootstrap_metrics,
    compute_percentile_interval,
    draw_bootstrap_weights,
)


def score_runs(*hits_by_seed):
    weights = draw_bootstrap_weights(tuple(map(str, range(len(hits_by_seed[0])))))
    return {
        seed: (hits.mean(), BootstrapDistribution(hits.astype(np.float32) @ weights / weights.sum(0), len(hits)))
        for seed, hits in enumerate(hits_by_seed)
    }


def score_correct_counts(*counts):
    return score_runs(*(np.arange(400) < count for count in counts))


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_difference_interval_covers_true_value(seeds):
    """Each image suits one method better, whatever the seed, and so does each seed. On average the two are equal."""
    rng = np.random.default_rng(seeds)
    covered = []
    for _ in range(150):
        advantage = rng.uniform(-0.25, 0.25, 200) + rng.normal(0, 0.02, (seeds, 1))
        draws = rng.random(200)
        difference = compute_difference(score_runs(*(draws < 0.6 + advantage)), score_runs(*(draws < 0.6 - advantage)))
        covered.append(difference.low < 0 < difference.high)
    assert np.mean(covered) >= 0.94


def test_pairing_detects_small_difference_despite_seed_variance():
    first = (220, 280, 340)
    second = (200, 261, 319)
    assert stats.ttest_ind(first, second).pvalue > 0.5
    difference = compute_difference(score_correct_counts(*first), score_correct_counts(*second))
    assert difference.verdict == HIGHER and difference.mean == pytest.approx(0.05) and 0.02 < difference.low < 0.04


def test_underpowered_comparison_is_not_reported_as_tie():
    assert compute_difference(score_correct_counts(340, 342), score_correct_counts(100, 264)).verdict == TOO_FEW
    assert compute_difference(score_correct_counts(340), score_correct_counts(100)).verdict == TOO_FEW
    same = compute_difference(score_correct_counts(300, 310, 320), score_correct_counts(300, 310, 320))
    assert same.verdict == UNCLEAR and same.low < 0 < same.high


@pytest.mark.parametrize("is_correct", [False, True])
def test_interval_has_width_when_all_or_none_are_correct(is_correct):
    target = np.arange(10) % 2
    scores = bootstrap_metrics(np.eye(2)[target if is_correct else 1 - target], target, list("abcdefghij"), [0.5, 0.5])
    assert scores["accuracy"].compute_interval() == pytest.approx(
        stats.binomtest(10 * is_correct, 10).proportion_ci(method="wilson"), abs=1e-4
    )
    assert len(scores) == 5 and all(np.ptp(score.compute_interval()) > 0.12 for score in scores.values())
    assert all(
        np.ptp(scores[name].compute_interval()) > 0.25 for name in ("accuracy", "balanced_accuracy", "balanced_rule")
    )


def test_auroc_interval_covers_class_of_three_images():
    rng = np.random.default_rng(0)
    target = np.arange(200) < 3
    covered = []
    for _ in range(60):
        risk = stats.norm.cdf(rng.normal(size=200) + 2.33 * target)
        low, high = bootstrap_metrics(np.c_[1 - risk, risk], target.astype(int), list(map(str, range(200))))[
            "auroc_macro"
        ].compute_interval()
        covered.append(low <= stats.norm.cdf(2.33 / 2**0.5) <= high)
    assert np.mean(covered) >= 0.95


def test_balanced_rule_interval_uses_reweighted_predictions():
    target = np.arange(200) % 2
    probabilities = np.where(target[:, None], [0.6, 0.4], [0.9, 0.1])
    scores = bootstrap_metrics(probabilities, target, list(map(str, range(200))), [0.75, 0.25])
    assert (
        scores["balanced_accuracy"].compute_interval()[1] < 0.55
        and scores["balanced_rule"].compute_interval()[0] > 0.95
    )


def test_bootstrap_intervals_match_scikit_learn_on_the_same_resamples(monkeypatch):
    rng = np.random.default_rng(0)
    true = rng.integers(3, size=90)
    groups = [str(row // 3) for row in range(90)]
    one_hot = np.eye(3)[true]
    scores = (one_hot + rng.normal(size=(90, 3))).round(1)  # with ties
    weights = draw_bootstrap_weights(tuple(groups))[:, :50]
    monkeypatch.setattr("noisyderm.statistics.intervals.draw_bootstrap_weights", lambda _: weights)
    assert (weights[::3] == weights[1::3]).all()
    expected = {
        "balanced_accuracy": [
            metrics.balanced_accuracy_score(true, scores.argmax(1), sample_weight=w) for w in weights.T
        ],
        "auroc_micro": [metrics.roc_auc_score(one_hot, scores, average="micro", sample_weight=w) for w in weights.T],
    }
    for name, values in expected.items():
        assert compute_percentile_interval(bootstrap_metrics(scores, true, groups)[name].values) == pytest.approx(
            np.percentile(values, [2.5, 97.5]), abs=1e-5
        )
