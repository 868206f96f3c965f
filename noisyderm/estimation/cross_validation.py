"""The estimator: two rounds of cross-validated heads, from features and labels to a ``NoiseEstimate``."""

import torch
from torch import Tensor

from losses.smoothing import rescale_class_rates
from noisyderm.errors import InputError
from noisyderm.estimation.annotators import compute_rating_log_likelihood, fit_annotator_matrices
from noisyderm.estimation.ensembles import HeadEnsemble, Objective, compute_cross_entropy
from noisyderm.estimation.label_scoring import build_noise_estimate
from noisyderm.estimation.noise_estimate import NoiseEstimate
from noisyderm.estimation.observed_labels import ObservedLabels
from noisyderm.estimation.transition_matrix import Candidates, TransitionFit, fit_transition_matrix

_GCE_Q = 0.9
_GCE_WARMUP = 0.3
_VERIFIED_WEIGHT_SLOPE = 40


def _compute_gce_loss(log_probs: Tensor, given: Tensor, progress: float) -> Tensor:
    """Return the generalised cross-entropy, after a warm-up without which rare classes are never learnt."""
    losses = compute_cross_entropy(log_probs, given, progress)
    return losses if progress < _GCE_WARMUP else -torch.expm1(-_GCE_Q * losses) / _GCE_Q


def _compute_forward_corrected_loss(log_probs: Tensor, log_likelihood: Tensor, progress: float) -> Tensor:
    """Return the negative log-probability of the labels, given their log-likelihood under each true class."""
    return -(log_probs + log_likelihood).logsumexp(2)


def _compute_verified_loss(log_probs: Tensor, targets: Tensor, progress: float) -> Tensor:
    """Return the forward-corrected loss plus the weighted loss of the verified label given the image's ratings.

    That term is unbiased even if the ratings decided which images were verified, as they do in a review.
    """
    log_likelihood, rating_log_likelihood, weights = targets.unbind(1)
    losses = _compute_forward_corrected_loss(log_probs, log_likelihood, progress)
    rating_losses = _compute_forward_corrected_loss(log_probs, rating_log_likelihood, progress)
    return losses + weights[:, 0] * (losses - rating_losses)


def _compute_verified_weight(labels: ObservedLabels, fit: TransitionFit) -> float:
    """Return a verified label's extra weight, which grows with the noise until both kinds have equal total weight."""
    verified = labels.verified[labels.train_mask]
    noise_rate = fit.error_probs.mean().item() + labels.count_disputed_images(labels.verified) / len(verified)
    return max(0, min((~verified).sum().item() / verified.sum().item() - 1, _VERIFIED_WEIGHT_SLOPE * noise_rate))


def estimate_label_noise(features: Tensor, labels: ObservedLabels) -> NoiseEstimate:
    """Estimate the transition matrix, and each label's probability of being wrong.

    Args:
        features: Shaped (fold, row, view, component), with a mean variance of 1; a first axis of size 1 serves all
            folds. The heads train on their device, and draw from torch's global generator.
        labels: The given labels, ratings and folds of those rows.
    """
    fit_mask = labels.support_mask & labels.train_mask
    if not fit_mask.any():
        raise InputError(
            "No label can be judged: that takes three more images with the same label, from two other groups."
            " Train on the labels as they are, with --model.loss torch.nn.CrossEntropyLoss"
        )

    def predict_logits(objective: Objective, targets: Tensor, epochs: int) -> Tensor:
        train_targets = targets[: labels.train_count].to(features.device)
        return HeadEnsemble(features, labels).fit(objective, train_targets, epochs).predict_out_of_fold()

    is_large = fit_mask.sum() >= max(20_000, 1000 * labels.class_count)
    first_epochs, second_epochs = (3, 8) if is_large else (8, 12)
    logits = predict_logits(_compute_gce_loss, labels.given, first_epochs)
    candidates = Candidates.from_logits(logits[fit_mask], labels.given[fit_mask], labels.verified[fit_mask])
    fit = fit_transition_matrix(candidates, inverse_temperature=1)
    # Each class's rate moves halfway to the overall rate: a class that is hard to see is not therefore noisy.
    overall_rate = fit.error_probs[~candidates.verified].mean().nan_to_num()
    initial_matrix = rescale_class_rates(fit.transition_matrix, lambda rates: (rates + overall_rate) / 2)

    if len(labels.ratings):
        annotators = fit_annotator_matrices(logits, labels, fit_mask)
        rating_log_likelihood = compute_rating_log_likelihood(
            annotators.matrices, annotators.rated_fractions, labels.ratings, len(logits)
        ).float()
        log_likelihood = labels.constrain_likelihood(rating_log_likelihood.clone(), labels.verified)
        log_likelihood[labels.verified] += rating_log_likelihood[labels.verified]
    else:
        log_likelihood = (fit.unverified_rates[:, None] * initial_matrix).log().float().T[labels.given]
        log_likelihood = labels.constrain_likelihood(log_likelihood, labels.verified)
        rating_log_likelihood = log_likelihood.new_zeros(1).expand_as(log_likelihood)
    if candidates.verified.any():
        weights = (_compute_verified_weight(labels, fit) * labels.verified)[:, None].expand_as(log_likelihood)
        targets = torch.stack([log_likelihood, rating_log_likelihood, weights], 1)
        logits = predict_logits(_compute_verified_loss, targets, second_epochs)
    else:
        logits = predict_logits(_compute_forward_corrected_loss, log_likelihood, second_epochs)
    return build_noise_estimate(logits, labels, initial_matrix, fit.unverified_rates)
