"""The single-label audit: the probability that each label is wrong."""

import numpy as np
import pandas as pd

from datamodules import NoisyDataModule
from lightning_modules import NoisyClassifier
from studies.audit.result import FLAG_THRESHOLD, AuditResult, EstimateSummary, Status, score_against_truth
from studies.runs.experiment import Experiment
from studies.runs.results.formatting import find_largest_confusions, format_inconclusive_estimate, format_noise_estimate
from studies.runs.results.raters import build_rater_table, describe_raters, format_raters

_MAX_SHOWN_CLASSES = 30
_AGREEMENT_MESSAGE = (
    "From the image alone, the held-out models agree with {agreement:.0%} of {images:,} {kind}"
    " ({balanced_agreement:.0%} if each class counts equally); the majority class would give {commonest_label:.0%}."
)


def _compute_label_agreement(rows: pd.DataFrame, pred_probs: np.ndarray) -> dict[str, dict[str, float]]:
    """Compare the out-of-fold predictions with the labels; under label noise this is a lower bound of accuracy."""
    is_predicted = (rows["split"] != "test") & rows["labelled"] & (np.ptp(pred_probs, axis=1) > 0)
    agreement = {}
    for kind, mask in {"labels": is_predicted, "verified labels": is_predicted & rows["verified"]}.items():
        if mask.any():
            given = rows["given"][mask]
            matches = given == pred_probs[mask].argmax(1)
            agreement[kind] = {
                "images": len(given),
                "agreement": float(matches.mean()),
                "balanced_agreement": float(matches.groupby(given).mean().mean()),
                "commonest_label": float(given.value_counts(normalize=True).max()),
            }
    return agreement


def find_label_issues(
    experiment: Experiment, data: NoisyDataModule, model: NoisyClassifier, rows: pd.DataFrame, fold_count: int | None
) -> AuditResult | None:
    """Score the labels of ``rows``, in which the test rows come last. Ranks other than the first return None."""
    trainer = experiment.build_trainer()
    if not trainer.is_global_zero:
        return None
    estimator = model.get_estimator(trainer)
    estimate = estimator.estimate_noise(data, ("train", "val"), include_test=True, fold_count=fold_count)
    names = np.array([*data.classes, ""])  # -1, for no label, selects the last
    given = rows["given"].to_numpy()
    is_scored = estimate.is_scored & estimate.is_conclusive
    is_certain = data.split_table.is_certain(rows).to_numpy()
    conditions = [~rows["labelled"], is_certain, is_scored]
    status = np.select(conditions, [Status.UNLABELLED, Status.VERIFIED, Status.SCORED], Status.UNSCORED)
    scores = np.select([is_certain, is_scored], [0, estimate.error_probs], np.nan)
    has_suggestion = (scores > FLAG_THRESHOLD) | ((status == Status.UNLABELLED) & estimate.is_conclusive)
    suggested = names[np.where(has_suggestion, estimate.suggested_labels, given)]
    issues = rows[["image"]].assign(given_label=names[given], suggested_label=suggested, score=scores, status=status)
    agreement = _compute_label_agreement(rows, estimate.pred_probs)
    train_mask = ((rows["split"] != "test") & rows["labelled"]).to_numpy()
    is_error = (given != rows["original"].to_numpy())[train_mask]
    summary = EstimateSummary(
        verdict=estimate.verdict,
        held_out_models=dict(agreement),
        estimated_noise_rate=estimate.noise_rate if estimate.is_conclusive else None,
        estimated_noise_rate_interval=estimate.noise_rate_interval.tolist(),
        against_truth=score_against_truth(is_error, scores[train_mask]),
        raters=describe_raters(data, estimate),
    )
    messages = [_AGREEMENT_MESSAGE.format(kind=kind, **metrics) for kind, metrics in agreement.items()]
    lines = [*messages, format_noise_estimate(estimate.summarize(), data.classes)]
    tables = {}
    noise_table = None
    if estimate.is_conclusive:
        if unscored := ", ".join(issues["given_label"][status == Status.UNSCORED].unique()[:12]):
            messages.append(f"Not judged, as too few other groups share the label: {unscored}.")
            lines.append(messages[-1])
        noise_table = pd.DataFrame(estimate.transition_matrix, pd.Index(data.classes, name="true class"), data.classes)
        tables["noise_matrix.csv"] = noise_table.reset_index(allow_duplicates=True)
        if len(noise_table) > _MAX_SHOWN_CLASSES:
            noise_table = find_largest_confusions(estimate.transition_matrix, data.classes)
    else:
        messages.append(format_inconclusive_estimate(summary.estimated_noise_rate_interval))
    if summary.raters:
        issues["consensus_label"] = names[np.where(is_scored, estimate.posterior.argmax(1), given)]
        tables["raters.csv"] = build_rater_table(summary.raters)
        raters = data.split_table.raters[: len(estimate.annotator_matrices)]
        index = pd.MultiIndex.from_product([raters, data.classes], names=["rater", "true class"])
        matrices = pd.DataFrame(estimate.annotator_matrices.reshape(len(index), -1), index, data.classes)
        tables["rater_matrices.csv"] = matrices.reset_index(allow_duplicates=True)
        lines.append(format_raters(summary.raters))
    acquisition_scores = estimate.compute_entropy() * estimate.is_conclusive
    pred_probs = pd.DataFrame(estimate.pred_probs, rows.index)
    return AuditResult(issues, acquisition_scores, pred_probs, summary, messages, lines, tables, noise_table)
