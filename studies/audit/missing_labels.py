"""The multi-label audit: the probability that each absent label is missing."""

import copy
import logging

import numpy as np
import pandas as pd
import torch

from datamodules import NoisyDataModule
from lightning_modules import NoisyClassifier
from noisyderm.estimation import missing_labels
from noisyderm.estimation.noise_estimate import CAN_JUDGE, TOO_WEAK
from noisyderm.estimation.observed_labels import assign_folds
from noisyderm.labels import get_label_array
from studies.audit.result import AuditResult, EstimateSummary, Status, score_against_truth
from studies.runs.experiment import Experiment
from studies.runs.results.formatting import format_rate

logger = logging.getLogger(__name__)

_MIN_LISTED_SCORE = 0.05  # below it, an image lists only its likeliest class
_MIN_AUROC = 0.65  # below it, a class is not scored


class MultiLabelResult(AuditResult):
    def select_example_classes(self, given: int, suggested: list[int], likeliest: list[int]) -> list[int]:
        return suggested

    def collect_suggestions(self, label_issues: pd.DataFrame) -> dict[str, list[str]]:
        return label_issues.groupby("image", sort=False)["suggested_label"].agg(list).to_dict()


def predict_out_of_fold(
    experiment: Experiment, data: NoisyDataModule, untrained: NoisyClassifier, fold_count: int
) -> np.ndarray:
    """Cross-validate by group; return the probabilities of the labelled rows, with the test rows last."""
    rows = data.table[(data.table["split"] != "test") & data.table["labelled"]]
    fold_indices = assign_folds(rows, fold_count, data.seed)
    fold_count = fold_indices.max() + 1
    pred_probs = np.empty((len(rows), len(data.classes)), np.float32)
    untrained.network.compute_fingerprint()  # once, for all its copies
    for fold in range(fold_count):
        trainer = experiment.build_trainer(limit_val_batches=0)
        model = copy.deepcopy(untrained)
        if trainer.is_global_zero:
            logger.info(f"Fold {fold + 1}/{fold_count}")
        split = data.table["split"].replace("val", "train")
        split.loc[rows.index[fold_indices == fold]] = "val"
        fold_data = data.with_split(split)
        trainer.fit(model, datamodule=fold_data)
        trainer.limit_val_batches = 1.0  # only now, so that the audited labels select no epoch
        trainer.validate(model, datamodule=fold_data, verbose=False)
        pred_probs[fold_indices == fold] = model.evaluation.probabilities.numpy()
    trainer.test(model, datamodule=fold_data, verbose=False)
    return np.concatenate([pred_probs, model.evaluation.probabilities.numpy()])


def find_missing_labels(
    experiment: Experiment, data: NoisyDataModule, model: NoisyClassifier, rows: pd.DataFrame, fold_count: int | None
) -> AuditResult | None:
    """Score the absent labels of ``rows`` (test rows last). All ranks train, and all but the first return None."""
    pred_probs = predict_out_of_fold(experiment, data, model, fold_count or 5)
    if not experiment.build_trainer().is_global_zero:
        return None
    rows = rows[rows["labelled"]]
    classes = np.array(data.classes)
    train = slice(int((rows["split"] != "test").sum()))
    given = get_label_array(rows, "given") == 1
    aurocs = missing_labels.compute_class_aurocs(pred_probs[train], given[train])
    is_scored = aurocs >= _MIN_AUROC
    is_certain = data.split_table.is_certain(rows).to_numpy()
    scores = missing_labels.estimate_missing_probs(torch.tensor(pred_probs), torch.tensor(given), train.stop).numpy()
    scores *= is_scored & ~is_certain[:, None]
    is_likeliest = np.arange(len(classes)) == np.where(given, -1, scores).argmax(1)[:, None]
    indices, class_indices = np.nonzero(((scores >= _MIN_LISTED_SCORE) | is_likeliest) & ~given)
    listed_scores = scores[indices, class_indices]
    conditions = [is_certain[indices], is_scored[class_indices]]
    status = np.select(conditions, [Status.VERIFIED, Status.SCORED], Status.UNSCORED)
    issues = rows[["image"]].assign(given_label=data.encoder.decode(given, data.classes)).iloc[indices]
    issue_scores = np.where(status == Status.UNSCORED, np.nan, listed_scores)
    issues = issues.assign(suggested_label=classes[class_indices], score=issue_scores, status=status)
    missing_counts = scores[train].sum(0, dtype=float)
    present_counts = missing_counts + given[train].sum(0)
    rate = float(missing_counts[is_scored].sum() / present_counts[is_scored].sum()) if is_scored.any() else None
    interval = missing_labels.compute_missing_rate_interval(pred_probs[train], given[train], rate or 0)
    class_rates = np.where(is_scored, missing_counts / np.maximum(present_counts, 1e-9), np.nan)
    rate_table = pd.DataFrame({"missing": class_rates}, pd.Index(classes, name="class"))
    auroc = float(np.nanmean(aurocs)) if np.isfinite(aurocs).any() else None
    is_missing = get_label_array(rows, "original")[train][~given[train]] == 1
    summary = EstimateSummary(
        verdict=CAN_JUDGE if is_scored.any() else TOO_WEAK,
        held_out_models={"auroc_macro": auroc},
        estimated_noise_rate=rate,
        estimated_noise_rate_interval=interval,
        against_truth=score_against_truth(is_missing, scores[train][~given[train]]),
    )
    messages = []
    if auroc:
        messages += [f"From the image alone, the held-out models have a mean AUROC of {auroc:.2f} against the labels."]
    if not is_scored.all():
        messages += [f"The held-out models cannot judge these classes: {', '.join(classes[~is_scored][:30])}."]
    lines = list(messages)
    if rate is not None:
        lines += [f"Estimated noise: {format_rate(rate, interval)} of the true labels are missing."]
    tables = {"missing_rates.csv": rate_table.reset_index()}
    noise_table = rate_table[is_scored] if is_scored.any() else None
    probs_by_row = pd.DataFrame(pred_probs, rows.index).reindex(data.table.index, fill_value=0.0)
    return MultiLabelResult(issues, listed_scores, probs_by_row, summary, messages, lines, tables, noise_table)
