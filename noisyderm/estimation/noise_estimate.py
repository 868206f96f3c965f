from dataclasses import dataclass
from typing import Any

import numpy as np

# The values of ``verdict``, which audit.json stores.
CAN_JUDGE = "can judge"
TOO_WEAK = "too weak"
NO_RELATION = "no relation"


@dataclass(frozen=True, eq=False)
class NoiseEstimate:
    # A row for each image:
    pred_probs: np.ndarray  # out-of-fold class probabilities, from the image alone
    likelihood: np.ndarray  # of the image's labels, under each true class
    error_probs: np.ndarray  # the probability that the given label is wrong
    suggested_labels: np.ndarray  # the most probable class other than the given one
    is_scored: np.ndarray  # if false, the label is taken as correct, or there is none
    # Of the training labels:
    transition_matrix: np.ndarray  # [j, k] = P(given k | true j)
    noise_rate: float
    noise_rate_interval: np.ndarray
    unscored_count: int  # labels that are neither scored nor verified
    verdict: str
    annotator_matrices: np.ndarray  # a transition matrix for each annotator, if there are any
    annotator_counts: np.ndarray  # the expected number of ratings in each entry of those

    @property
    def is_conclusive(self) -> bool:
        return self.verdict == CAN_JUDGE

    @property
    def sample_arrays(self) -> dict[str, np.ndarray]:
        """The rows that training batches carry, by the names that a loss declares."""
        return {"held_out": self.pred_probs, "likelihood": self.likelihood}

    @property
    def posterior(self) -> np.ndarray:
        """Each true class's probability, given the image and its labels."""
        joint = self.pred_probs * self.likelihood
        return joint / joint.sum(1, keepdims=True)

    def compute_entropy(self) -> np.ndarray:
        """Return the entropy of each image's posterior."""
        posterior = self.posterior.astype(float)
        return -(posterior * np.log(posterior.clip(1e-300))).sum(1)

    def summarize(self) -> dict[str, Any]:
        """Return the metrics that a run stores. An inconclusive estimate has only its interval."""
        summary: dict[str, Any] = {"noise_rate_interval": self.noise_rate_interval}
        if self.is_conclusive:
            summary |= {"noise_rate": self.noise_rate, "noise_matrix": self.transition_matrix}
        return summary | ({"unjudged_labels": self.unscored_count} if self.unscored_count else {})
