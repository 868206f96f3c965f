"""The typed record of result.json, and the migration of its older formats."""

from typing import Any

import numpy as np
from pydantic import Field, model_validator

from noisyderm.io.records import Record
from noisyderm.statistics.matrices import EncodedMatrix

RESULT_VERSION = 2

type Scores = dict[str, Any]  # of one checkpoint on one split; the task decides the keys
type Diagnostics = dict[str, Any]  # the loss decides the keys


class DataSummary(Record):
    source: str
    synthetic: bool
    identity: str  # a digest of the images, the split and the true labels
    source_identity: str  # the same with the given labels
    classes: list[str]
    counts: dict[str, list[int]]  # by split and class
    images: dict[str, int]  # by split
    unlabelled: int = 0
    left_out: int = 0
    verified: int = 0
    groups: int
    test_set: str
    leaked_test_images: int
    conflicting_copies: list[list[str]]

    @model_validator(mode="before")
    @classmethod
    def _add_missing_fields(cls, stored: Any) -> Any:
        """Older releases knew one class and one label column for each image."""
        if not isinstance(stored, dict) or not isinstance(stored.get("counts"), dict):
            return stored
        images = stored.get("images") or {split: sum(counts) for split, counts in stored["counts"].items()}
        return {"source_identity": stored.get("identity")} | stored | {"images": images}


class NoiseSummary(Record):
    """The given training labels against the original ones."""

    name: str
    realised_rate: float
    realised_counts: EncodedMatrix = Field(default=[])  # single-label
    missing_counts: list[int] = Field(default=[])  # multi-label, by class
    wrong_counts: list[int] = Field(default=[])


class Hardware(Record):
    type: str
    name: str
    devices: int
    precision: str


class RaterConfusion(Record):
    true: str
    given: str
    rate: float = Field(validation_alias="share", serialization_alias="share")  # within the true class


class RaterSummary(Record):
    rater: str
    ratings: int
    error_rate: float
    low: float  # the 95% interval covers the sampling error alone
    high: float
    confusions: list[RaterConfusion]


class RunDescription(Record):
    """The part of the result that precedes the scoring. Defaults are the values of files that lack the key."""

    format_version: int
    task: str = Field(default="single_label", pattern="^(single|multi)_label$")
    loss: str
    seed: int
    epochs: int
    monitor: str | None = None
    data: DataSummary
    noise: NoiseSummary
    loss_diagnostics: Diagnostics
    settings: dict[str, Any]  # the config, by dotted key
    hardware: Hardware
    versions: dict[str, str]


class RunResult(RunDescription):
    file_kind = "run result"
    supported_version = RESULT_VERSION

    first_format: int = 1  # of the release that started the run
    user_files: dict[str, str] = Field(default={}, validation_alias="own_files", serialization_alias="own_files")
    val: dict[str, Scores] = Field(default={})  # by checkpoint: last and best
    test: dict[str, Scores]
    raters: list[RaterSummary] = Field(default=[], exclude_if=lambda raters: not raters)
    seconds: dict[str, float]

    @property
    def scores_by_split(self) -> dict[str, dict[str, Scores]]:
        """Only the splits that were scored: format 1 has no validation scores."""
        return {split: scores for split, scores in (("val", self.val), ("test", self.test)) if scores}

    def compute_baseline_scores(self) -> dict[str, float]:
        """Return the test scores of a model that ignores the image, by metric. An undefined score is omitted."""
        counts = self.data.counts["test"]
        if self.task == "multi_label":  # one probability for all images and classes
            prevalence = float(np.mean([count for count in counts if count])) / self.data.images["test"]
            return {"mean_average_precision": prevalence, "auroc_macro": 0.5, "auroc_micro": 0.5}
        accuracy = counts[np.argmax(self.data.counts["train"])] / self.data.images["test"]  # of the majority class
        scores = {"accuracy": accuracy, "auroc_micro": (1 + accuracy - (1 - accuracy) / (len(counts) - 1)) / 2}
        if all(counts):  # as for the models, a mean over the classes needs all of them
            scores |= {"balanced_accuracy": 1 / len(counts), "balanced_rule": 1 / len(counts), "auroc_macro": 0.5}
        return scores

    @property
    def legacy_defect(self) -> str | None:
        """How release 0.1.0 trained this run differently from later releases, as a relative clause."""
        if self.first_format > 1:
            return None
        if not self.settings["model.frozen"]:
            return "whose transforms all drew the same random numbers"
        if "SPLC" in self.loss or "HillLoss" in self.loss:
            return "which started sigmoid losses too low"
        return None

    @model_validator(mode="after")
    def _discard_legacy_values(self) -> "RunResult":
        """Older releases stored a noise rate of 0 during a warm-up, and class means that omit untested classes."""
        diagnostics = self.loss_diagnostics
        if diagnostics.get("noise_rate") == 0 and "noise_rate_interval" not in diagnostics:
            diagnostics.pop("noise_matrix", None)
        for scores in (*self.val.values(), *self.test.values()):
            if self.task == "single_label" and None in scores.get("recall", {}).values():
                balanced_rule = scores["balanced_rule"] | {"balanced_accuracy": None}
                scores.update(balanced_accuracy=None, auroc_macro=None, balanced_rule=balanced_rule)
        return self
