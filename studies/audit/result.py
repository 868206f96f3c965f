"""An audit's result, and the typed record of audit.json."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from pydantic import Field
from sklearn.metrics import average_precision_score, precision_recall_fscore_support

from noisyderm.io.records import Record
from studies.runs.results.record import DataSummary, RaterSummary

FLAG_THRESHOLD = 0.5


class Status:
    """The values of the column ``status``."""

    SCORED = "judged"
    UNSCORED = "not judged"
    VERIFIED = "verified"
    UNLABELLED = "no label"


class EstimateSummary(Record):
    verdict: str
    held_out_models: dict[str, dict[str, int | float] | float | None]  # agreement by kind of label, or auroc_macro
    estimated_noise_rate: float | None
    estimated_noise_rate_interval: list[float]
    against_truth: dict[str, float] = Field(default={}, exclude_if=lambda metrics: not metrics)
    raters: list[RaterSummary] = Field(default=[], exclude_if=lambda raters: not raters)


class AuditSummary(EstimateSummary):
    file_kind = "audit summary"

    id: str
    images: int
    flagged: int
    flagged_in_test: int
    judged: int
    duplicates: dict[str, int]  # the counts of pairs
    unusual_images: int
    data: DataSummary


@dataclass
class AuditResult:
    """The scored labels. The methods define what a reviewer is asked; the multi-label audit overrides them."""

    label_issues: pd.DataFrame  # image, given_label, suggested_label, score and status, by row of the data's table
    acquisition_scores: np.ndarray  # for each label issue: how much training would gain from the answer
    pred_probs: pd.DataFrame  # out-of-fold, by row of the data's table
    summary: EstimateSummary
    messages: list[str]  # for the page: how well the models do, and what they cannot score
    terminal_lines: list[str]
    tables: dict[str, pd.DataFrame]  # by file name
    noise_table: pd.DataFrame | None  # for the page

    def select_example_classes(self, given: int, suggested: list[int], likeliest: list[int]) -> list[int]:
        """Select the classes whose examples are shown beside an image; ``suggested`` holds one class or none."""
        alternatives = [index for index in suggested + likeliest if index != given]
        return [int(given), *alternatives[:1]] if given >= 0 else alternatives[:2]

    def collect_suggestions(self, label_issues: pd.DataFrame) -> dict[str, list[str]]:
        """Return, by image, the classes that each need an answer before the image counts as verified."""
        return {}


def score_against_truth(is_error: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Score the detection of the label errors ``is_error``; empty if there are none."""
    if not is_error.any():
        return {}
    flagged = scores > FLAG_THRESHOLD
    precision, recall, f1, _ = precision_recall_fscore_support(is_error, flagged, average="binary", zero_division=0)
    average_precision = float(average_precision_score(is_error, np.nan_to_num(scores)))
    return {"average_precision": average_precision, "precision": precision, "recall": recall, "f1": f1}
