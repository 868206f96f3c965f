"""Confidence intervals of the metrics, from a bootstrap over the groups (lesions or patients) of a test set."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import pandas as pd
from scipy import stats

from noisyderm.statistics.metrics import average_defined, build_class_mask, compute_proportion, compute_scores

RESAMPLES = 1000
# For each average: its per-class metric (None if pooled), and a factor on the error from positives that the sample
# lacks. It is 1 if they can score at chance level, and 2 if they can score worse.
_AVERAGES = {
    "mean_average_precision": ("average_precision", 2),
    "f1_macro": ("f1", 2),
    "f1_micro": (None, 2),
    "auroc_macro": ("auroc", 1),
    "auroc_micro": (None, 1),
}


@lru_cache(maxsize=2)
def draw_bootstrap_weights(groups: tuple[str, ...]) -> np.ndarray:
    """Draw how often each image (row) is in each resample (column). The images of a group are drawn together."""
    codes, names = pd.factorize(pd.Series(groups))
    draws = np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), RESAMPLES)
    return np.ascontiguousarray(draws.T[codes], np.float32)


def compute_percentile_interval(values: np.ndarray) -> list[float]:
    return np.nanpercentile(values, [2.5, 97.5]).tolist()


def compute_proportion_interval(hits: np.ndarray, groups: Sequence[str]) -> list[float]:
    """Compute the bootstrap's 95% interval, widened to Wilson's, which does not collapse at 0 or 1."""
    low, high = compute_percentile_interval(compute_proportion(hits, draw_bootstrap_weights(tuple(groups))))
    sample_size = len(hits) if low < high else len(set(groups))  # no evidence that a group's images differ
    wilson = stats.binomtest(round(hits.mean() * sample_size), sample_size).proportion_ci(method="wilson")
    return [min(low, float(wilson.low)), max(high, float(wilson.high))]


def compute_zero_count_bound(count: int | np.ndarray) -> np.ndarray:
    """Compute the upper end of Wilson's 95% interval for an event that occurs in none of ``count`` cases."""
    return 1.96**2 / (np.asarray(count) + 1.96**2)


@dataclass
class BootstrapDistribution:
    """One run's score under each resample of its test set.

    Resampling shows nothing that a class's few images do not, and cannot vary a class that is all right or all wrong.
    ``unseen`` holds, for each class, how much lower (negative) or higher that may make the true score.
    """

    values: np.ndarray
    group_count: int
    unseen: np.ndarray = field(default_factory=lambda: np.zeros(1))
    min_interval: tuple[float, float] = (1, 0)  # the result contains it

    def compute_interval(self) -> list[float]:
        if np.isnan(self.values).all():
            return [np.nan, np.nan]
        low, high = compute_percentile_interval(self.values)
        median = np.nanmedian(self.values).item()
        down, up = (float(np.linalg.norm(part)) for part in (self.unseen.clip(max=0), self.unseen.clip(min=0)))
        if low == high and not self.unseen.any():
            down = up = float(compute_zero_count_bound(self.group_count))
        low = min(float(median - np.hypot(median - low, down)), self.min_interval[0])
        high = max(float(median + np.hypot(high - median, up)), self.min_interval[1])
        return [max(0.0, low), min(1.0, high)]


def bootstrap_metrics(
    probabilities: np.ndarray, target: np.ndarray, groups: Sequence[str], class_prior: Sequence[float] | None = None
) -> dict[str, BootstrapDistribution]:
    """Compute the headline metrics of ``compute_scores`` under each resample of ``groups``."""
    scores = compute_scores(probabilities, target, class_prior, draw_bootstrap_weights(tuple(groups)))
    is_class = build_class_mask(target, probabilities.shape[1])
    present = is_class.any(0)
    codes, names = pd.factorize(pd.Series(groups))

    def compute_bounds(masks: np.ndarray) -> np.ndarray:
        """Bound each class's unseen fraction of positives, divided by the number of classes in the average."""
        return compute_zero_count_bound(np.array([len(set(codes[mask])) for mask in masks])) / len(masks)

    class_bounds = compute_bounds(is_class.T[present])
    pooled_bounds = compute_bounds(is_class.T.any(0, keepdims=True))

    def describe_recall(rule_scores: dict[str, np.ndarray]) -> BootstrapDistribution:
        recall = rule_scores["recall"][present]
        direction = np.select([np.fmax.reduce(recall, 1) == 0, np.fmin.reduce(recall, 1) == 1], [1, -1])
        return BootstrapDistribution(rule_scores["balanced_accuracy"], len(names), direction * class_bounds)

    distributions = {}
    if "accuracy" in scores:
        low, high = compute_proportion_interval(probabilities.argmax(1) == target, groups)
        distributions["accuracy"] = BootstrapDistribution(scores["accuracy"], len(names), min_interval=(low, high))
        distributions["balanced_accuracy"] = describe_recall(scores)
    for name, (per_class, factor) in _AVERAGES.items():
        if name in scores:
            means = average_defined(scores[per_class][present].T if per_class else scores[name][:, None])
            unseen = np.nan_to_num(factor * (0.5 - means)) * (class_bounds if per_class else pooled_bounds)
            distributions[name] = BootstrapDistribution(scores[name], len(names), unseen)
    if "balanced_rule" in scores:
        distributions["balanced_rule"] = describe_recall(scores["balanced_rule"])
    return distributions
