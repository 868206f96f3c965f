"""Comparing noise models by likelihood: no noise, class-conditional noise, instance-dependent noise, and no signal."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from noisyderm.estimation.noise_estimate import CAN_JUDGE, NO_RELATION, TOO_WEAK
from noisyderm.estimation.transition_matrix import Candidates, TransitionFit, fit_transition_matrix
from noisyderm.optimization import minimize_loss

_INVERSE_TEMPERATURES = (0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.4, 1.6, 2)
_INSTANCE_DEPENDENCES = ((0.1, 1), (0.1, 1.12), (0.2, 1), (0.2, 1.12))  # each with a factor on the inverse temperature
_WEAK_GAIN = 3  # in log-likelihood
_STRONG_GAIN = 10
_PRIOR_SLOPE = 20
_EVEN_ODDS_RATE = 0.15
_MIN_NOISE_PROBABILITY = 0.05  # keeps the scores in order where no noise is detected
_HIGH_NOISE_RATE = 0.12


def _compute_margin(proportion: float, count: int) -> float:
    return 1.96 * math.sqrt((proportion * (1 - proportion) + 1 / count) / count)


@dataclass
class NoiseModels:
    class_conditional_fit: TransitionFit  # one matrix for all images
    best_fit: TransitionFit
    gain_over_noise_free: float  # in log-likelihood
    gain_over_null: float

    @property
    def noise_probability(self) -> float:
        """The probability that there is noise. A hard class also looks like noise, but explains only a low rate."""
        if self.verdict == NO_RELATION:
            return 0.0
        prior_log_odds = _PRIOR_SLOPE * (self.best_fit.error_probs.mean() - _EVEN_ODDS_RATE)
        return max(_MIN_NOISE_PROBABILITY, (self.gain_over_noise_free + prior_log_odds).sigmoid().item())

    @property
    def verdict(self) -> str:
        """Many disputed labels, with no evidence of noise, may all be the models' own errors."""
        if self.gain_over_null < _WEAK_GAIN:
            return NO_RELATION
        is_high_rate = self.best_fit.error_probs.mean() > _HIGH_NOISE_RATE
        return TOO_WEAK if self.gain_over_noise_free < _WEAK_GAIN and is_high_rate else CAN_JUDGE

    def compute_rate_interval(self, candidates: Candidates) -> tuple[float, float]:
        """Bound the noise rate, given that label errors and model errors cannot be told apart; add sampling error.

        At the upper bound, every label that the model disputes is wrong. At the lower bound, half as many model
        errors again have been counted as label errors.
        """
        fits = (self.class_conditional_fit, self.best_fit)
        min_rate, max_rate = sorted(fit.error_probs.mean().item() for fit in fits)
        count = len(candidates.classes)
        is_disputed = (candidates.logits.argmax(1) != candidates.classes[:, 0]) & ~candidates.verified
        disputed_rate = max(max_rate, is_disputed.sum().item() / count)
        low = max(0, min_rate - (disputed_rate - max_rate) / 2 - _compute_margin(min_rate, count))
        high = min(1, disputed_rate + _compute_margin(disputed_rate, count))
        return low if self.gain_over_noise_free > _STRONG_GAIN else 0, 1 if self.verdict == NO_RELATION else high


def _compute_noise_free_log_likelihood(candidates: Candidates) -> float:
    """Return the log-likelihood if every label is correct, after fitting a temperature and a bias for each class."""
    logits = candidates.logits
    given = candidates.classes[:, 0]
    scale = torch.ones((), requires_grad=True)
    bias = torch.zeros(logits.shape[1], requires_grad=True)
    mean_loss = minimize_loss(lambda: functional.cross_entropy(scale * logits + bias, given), [scale, bias], 20)
    return -mean_loss * len(given) + _compute_verification_log_likelihood(candidates)


def _compute_null_log_likelihood(candidates: Candidates) -> float:
    """Return the log-likelihood if the labels are independent of the images."""
    counts = candidates.classes[:, 0].bincount().double()
    return counts.xlogy(counts / counts.sum()).sum().item() + _compute_verification_log_likelihood(candidates)


def _compute_verification_log_likelihood(candidates: Candidates) -> float:
    verified = candidates.verified_counts
    totals = candidates.classes[:, 0].bincount(minlength=len(verified))
    return sum(counts.xlogy(counts / totals.clamp_min(1)).sum().item() for counts in (verified, totals - verified))


def fit_noise_models(candidates: Candidates, initial_matrix: Tensor, unverified_rates: Tensor) -> NoiseModels:
    """Fit each noise model, at the inverse temperature that is most likely under ``initial_matrix``."""
    scale = max(_INVERSE_TEMPERATURES, key=partial(candidates.compute_log_likelihood, initial_matrix, unverified_rates))
    calibrated = fit_transition_matrix(candidates, scale)
    # Sharper probabilities would count the models' errors as noise.
    conditional = calibrated if scale <= 1 else fit_transition_matrix(candidates, 1)
    fits = (fit_transition_matrix(candidates, factor * scale, exponent) for exponent, factor in _INSTANCE_DEPENDENCES)
    dependent = max(fits, key=lambda fit: fit.log_likelihood)
    conditional_score = max(calibrated.log_likelihood, conditional.log_likelihood)
    best = dependent if dependent.log_likelihood > conditional_score + _STRONG_GAIN else conditional
    noisy_score = max(conditional_score, best.log_likelihood)
    clean_score = _compute_noise_free_log_likelihood(candidates)
    null_score = _compute_null_log_likelihood(candidates)
    return NoiseModels(conditional, best, noisy_score - clean_score, max(noisy_score, clean_score) - null_score)
