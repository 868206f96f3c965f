"""The scores and curves of a referral decision, and the record that ``calibrate`` stores as decision.json."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from pydantic import Field
from sklearn.metrics import roc_curve

from noisyderm.io.records import Record
from noisyderm.statistics.intervals import compute_proportion_interval
from noisyderm.statistics.metrics import compute_proportion, compute_scores
from noisyderm.statistics.operating_point import OperatingPoint
from studies.report.forms.figures import COLOURS

_BIN_COUNT = 10
_MIN_BIN_SIZE = 5


class DecisionScores(Record):
    """Each proportion has a 95% interval. Both are None if the denominator is 0."""

    images: int
    positives: int
    referred: int
    sensitivity: float | None
    sensitivity_interval: list[float] | None
    specificity: float | None
    specificity_interval: list[float] | None
    ppv: float | None
    ppv_interval: list[float] | None
    npv: float | None
    npv_interval: list[float] | None


class SensitivityTarget(Record):
    sensitivity: float
    confidence: float
    promised: bool  # whether positive_groups is large enough for that sensitivity at that confidence
    positive_groups: int
    threshold_from: str
    calibration_from: str


class DecisionResult(OperatingPoint):
    target: SensitivityTarget = Field(validation_alias="wanted", serialization_alias="wanted")
    scores: dict[str, DecisionScores]


def score_decision(referred: np.ndarray, positive: np.ndarray, groups: np.ndarray) -> DecisionScores:
    proportions = {  # the numerator's condition, and the denominator
        "sensitivity": (referred, positive),
        "specificity": (~referred, ~positive),
        "ppv": (positive, referred),
        "npv": (~positive, ~referred),
    }
    scores: dict[str, Any] = {}
    for name, (hits, mask) in proportions.items():
        scores[name] = scores[f"{name}_interval"] = None
        if mask.any():
            scores[name] = compute_proportion(hits[mask])
            scores[f"{name}_interval"] = compute_proportion_interval(hits[mask], groups[mask].tolist())
    return DecisionScores(images=len(positive), positives=int(positive.sum()), referred=int(referred.sum()), **scores)


def format_decision_scores(scores_by_subset: dict[str, DecisionScores]) -> str:
    def format_proportion(value: float | None, interval: list[float] | None) -> str:
        return f"{value:.1%} ({interval[0]:.1%}–{interval[1]:.1%})" if interval else "–"

    rows = {}
    for title, scores in scores_by_subset.items():
        rows[title] = {
            "positives": f"{scores.positives:,} of {scores.images:,}",
            "sensitivity": format_proportion(scores.sensitivity, scores.sensitivity_interval),
            "specificity": format_proportion(scores.specificity, scores.specificity_interval),
            "PPV": format_proportion(scores.ppv, scores.ppv_interval),
        }
    return pd.DataFrame(rows).T.to_string()


def _compute_reliability(risks: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Compute the mean risk and the fraction of positives in bins of equal width."""
    indices = (risks * _BIN_COUNT).astype(int).clip(max=_BIN_COUNT - 1)
    bins = pd.DataFrame({"risk": risks, "positive": positive}).groupby(indices)
    return bins.mean()[bins.size() >= _MIN_BIN_SIZE].to_numpy().T


def plot_decision_curves(splits: dict[str, tuple[np.ndarray, ...]], threshold: float, title: str) -> Figure:
    """Plot ROC and reliability curves from each split's positives, calibrated risks and uncalibrated risks."""
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    roc, reliability = figure.subplots(1, 2)
    for colour, (name, (positive, risks, raw_risks)) in zip(COLOURS, splits.items(), strict=False):
        if positive.all() or not positive.any():
            continue
        auroc = compute_scores(risks[:, None], positive[:, None])["auroc_micro"].item()
        roc.plot(*roc_curve(positive, risks)[:2], color=colour, label=f"{name}, AUROC {auroc:.3f}")
        roc.plot((risks[~positive] >= threshold).mean(), (risks[positive] >= threshold).mean(), "o", color=colour)
        reliability.plot(*_compute_reliability(risks, positive), "o-", color=colour, markersize=3, label=name)
        reliability.plot(*_compute_reliability(raw_risks, positive), ":", color=colour, label=f"{name}, uncalibrated")
    roc.set(title="ROC curve; the dots are the threshold", xlabel="1 − specificity", ylabel="Sensitivity")
    reliability.set(title="Reliability", xlabel="Predicted probability", ylabel="Fraction of positives")
    for axes, corner in ((roc, "lower right"), (reliability, "upper left")):
        axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.8, zorder=0)
        axes.legend(loc=corner)
    figure.suptitle(title)
    return figure
