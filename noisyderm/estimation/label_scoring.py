"""From out-of-fold logits to each label's error probability, and to the ``NoiseEstimate``."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from losses.smoothing import smooth_transition_matrix
from noisyderm.estimation.annotators import compute_rating_log_likelihood, fit_annotator_matrices
from noisyderm.estimation.model_selection import NoiseModels, fit_noise_models
from noisyderm.estimation.noise_estimate import CAN_JUDGE, NO_RELATION, NoiseEstimate
from noisyderm.estimation.observed_labels import ObservedLabels
from noisyderm.estimation.transition_matrix import Candidates, compute_error_probs

_RATING_CORRELATION = 0.25  # annotators err on the same images, so three ratings count as about two
_FULL_TEMPERING_COUNT = 300  # verified labels
_MIN_DISPUTED_IMAGES = 20  # annotators' disagreement on this many images proves that there is noise


@dataclass
class _LabelScores:
    """Tensors named as in ``NoiseEstimate``."""

    log_likelihood: Tensor
    error_probs: Tensor
    suggested_labels: Tensor
    transition_matrix: Tensor
    annotator_matrices: Tensor
    annotator_counts: Tensor


def _score_single_labels(logits: Tensor, labels: ObservedLabels, models: NoiseModels) -> _LabelScores:
    fit = models.best_fit
    identity = torch.eye(labels.class_count, dtype=torch.float64)
    unverified_matrix = fit.unverified_rates[:, None] * identity.lerp(fit.transition_matrix, models.noise_probability)
    candidates = Candidates.from_logits(logits, labels.given.clamp_min(0), labels.verified)
    posterior = fit.compute_posterior(candidates)
    return _LabelScores(
        log_likelihood=unverified_matrix.log().T[labels.given],
        error_probs=models.noise_probability * compute_error_probs(posterior),
        suggested_labels=candidates.classes.gather(1, 1 + posterior[:, 1:].argmax(1, keepdim=True))[:, 0],
        transition_matrix=unverified_matrix + (1 - fit.unverified_rates).diag(),
        annotator_matrices=torch.empty(0, *identity.shape),
        annotator_counts=torch.empty(0, *identity.shape),
    )


def _score_ratings(logits: Tensor, labels: ObservedLabels, fit_mask: Tensor, noise_probability: float) -> _LabelScores:
    fits = {scale: fit_annotator_matrices(scale * logits, labels, fit_mask) for scale in (0.7, 0.85, 1)}
    inverse_temperature, fit = max(fits.items(), key=lambda item: item[1].log_likelihood)
    identity = torch.eye(labels.class_count, dtype=torch.float64)
    given = labels.given.clamp_min(0)
    matrices = identity.lerp(fit.matrices, noise_probability)
    counts = matrices * fit.counts.sum(2, keepdim=True) if noise_probability < 1 else fit.counts
    log_likelihood = compute_rating_log_likelihood(matrices, fit.rated_fractions, labels.ratings, len(logits))
    rating_counts = labels.ratings[:, 0].bincount(minlength=len(given)).clamp_min(1)
    discount = 1 / (1 + _RATING_CORRELATION * (rating_counts[:, None] - 1))
    log_likelihood = (discount * log_likelihood).log_softmax(1)
    constrained = labels.constrain_likelihood(log_likelihood.float(), labels.verified)
    posterior = (inverse_temperature * logits + constrained).double().softmax(1)
    other_probs = posterior.scatter(1, given[:, None], 0)
    matrix = smooth_transition_matrix(torch.zeros_like(identity).index_add_(1, given[fit_mask], posterior[fit_mask].T))
    error_probs = other_probs.sum(1).clamp_max(1)
    return _LabelScores(log_likelihood, error_probs, other_probs.argmax(1), matrix, matrices, counts)


def build_noise_estimate(
    logits: Tensor, labels: ObservedLabels, initial_matrix: Tensor, unverified_rates: Tensor
) -> NoiseEstimate:
    """Score the labels by the out-of-fold ``logits`` of models that were forward-corrected with ``initial_matrix``."""
    given = labels.given
    is_labelled = given >= 0
    fit_mask = labels.support_mask & labels.train_mask
    is_scored = labels.support_mask & ~labels.verified
    candidates = Candidates.from_logits(logits[fit_mask], given[fit_mask], labels.verified[fit_mask])
    models = fit_noise_models(candidates, initial_matrix, unverified_rates)
    has_multiple_ratings = labels.ratings[:, 0].bincount(minlength=len(given)) > 1
    annotators_disagree = labels.count_disputed_images(has_multiple_ratings) >= _MIN_DISPUTED_IMAGES
    if annotators_disagree and models.verdict != CAN_JUDGE:
        is_scored &= has_multiple_ratings
    if len(labels.ratings):
        is_disputed = labels.count_disputed_images(is_labelled) >= _MIN_DISPUTED_IMAGES
        is_noise_proven = annotators_disagree or (is_disputed and models.verdict != NO_RELATION)
        scores = _score_ratings(logits, labels, fit_mask, 1 if is_noise_proven else models.noise_probability)
    else:
        scores = _score_single_labels(logits, labels, models)

    is_class_fitted = given[fit_mask].bincount(minlength=labels.class_count)[:, None] > 0
    log_likelihood = torch.where(is_class_fitted.T, scores.log_likelihood.float(), -torch.inf)
    if models.best_fit.instance_dependence:  # the labels then repeat the image's evidence, so they are tempered
        log_likelihood *= 1 - min(1, candidates.verified.sum().item() / _FULL_TEMPERING_COUNT) / 2
    pred_probs = logits.softmax(1)
    pred_probs[is_labelled & ~labels.support_mask] = 1 / labels.class_count
    error_probs = scores.error_probs * is_scored
    fallback_labels = torch.where(is_labelled, given, logits.argmax(1))

    rate_mask = is_labelled & labels.train_mask
    label_count = int(rate_mask.sum())
    noise_rate = error_probs[rate_mask].mean().item()
    unscored_count = int((rate_mask & ~is_scored & ~labels.verified).sum())
    low, high = int(fit_mask.sum()) / label_count * np.array(models.compute_rate_interval(candidates))
    high = min(1, high + unscored_count / label_count)  # any of the unscored labels may be wrong
    return NoiseEstimate(
        pred_probs=pred_probs.numpy(),
        likelihood=labels.constrain_likelihood(log_likelihood, is_labelled & ~is_scored).exp().numpy(),
        error_probs=error_probs.numpy(),
        suggested_labels=torch.where(is_scored, scores.suggested_labels, fallback_labels).numpy(),
        is_scored=is_scored.numpy(),
        transition_matrix=torch.where(is_class_fitted, scores.transition_matrix, torch.eye(labels.class_count)).numpy(),
        noise_rate=noise_rate,
        noise_rate_interval=np.array([min(noise_rate, low), max(noise_rate, high)]),
        unscored_count=unscored_count,
        verdict=CAN_JUDGE if annotators_disagree or labels.verified[rate_mask].all() else models.verdict,
        annotator_matrices=scores.annotator_matrices.numpy(),
        annotator_counts=scores.annotator_counts.numpy(),
    )
