"""The confidence interval of the difference between two methods that share seeds and test images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from noisyderm.statistics.intervals import BootstrapDistribution, compute_zero_count_bound

HIGHER = "higher"
LOWER = "lower"
TOO_FEW = "too few runs to tell"
UNCLEAR = "no clear difference"

type ScoresBySeed = dict[int, tuple[float, BootstrapDistribution]]


@dataclass(frozen=True)
class Difference:
    """The first method's mean score minus the second's, with a 95% interval. With one run it omits seed variance."""

    mean: float
    low: float
    high: float
    verdict: str
    paired: bool  # by seed

    @property
    def mean_and_bounds(self) -> tuple[float, float, float]:
        return self.mean, self.low, self.high


def _compute_seed_margin(values: Sequence[float]) -> float:
    return float(stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / np.sqrt(len(values)))


def _compute_image_margin(first: Sequence[BootstrapDistribution], second: Sequence[BootstrapDistribution]) -> float:
    """Compute the margin on resamples that all runs share, so that images that are hard for all cancel out."""
    values = np.mean([run.values for run in first], 0) - np.mean([run.values for run in second], 0)
    unseen = np.linalg.norm(np.mean([run.unseen for run in first], 0) - np.mean([run.unseen for run in second], 0))
    group_count = first[0].group_count
    if (deviation := np.nanstd(values)) < 1e-7:
        return float(np.hypot(compute_zero_count_bound(group_count), unseen))
    # The continuity correction matters in a small test set.
    return float(np.hypot(stats.t.ppf(0.975, max(1, group_count - 1)) * deviation + 0.5 / group_count, unseen))


def compute_difference(first: ScoresBySeed, second: ScoresBySeed) -> Difference:
    """Compare two methods, adding the margins of the seeds and of the test images in quadrature."""
    first_scores, first_resamples = zip(*first.values(), strict=True)
    second_scores, second_resamples = zip(*second.values(), strict=True)
    mean = float(np.mean(first_scores) - np.mean(second_scores))
    image_margin = _compute_image_margin(first_resamples, second_resamples)
    paired = first.keys() == second.keys()
    if min(len(first), len(second)) < 2:
        return Difference(mean, max(-1, mean - image_margin), min(1, mean + image_margin), TOO_FEW, paired)
    if paired:
        seed_margin = _compute_seed_margin([first[seed][0] - second[seed][0] for seed in first])
    else:
        seed_margin = float(np.hypot(_compute_seed_margin(first_scores), _compute_seed_margin(second_scores)))
    margin = float(np.hypot(seed_margin, image_margin))
    if abs(mean) > margin:
        verdict = HIGHER if mean > 0 else LOWER
    else:
        verdict = TOO_FEW if abs(mean) > image_margin or seed_margin > 2 * image_margin else UNCLEAR
    return Difference(mean, max(-1, mean - margin), min(1, mean + margin), verdict, paired)
