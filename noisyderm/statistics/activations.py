"""The two mappings from logits to probabilities: softmax for one class an image, and sigmoid for multi-label data."""

from torch import Tensor
from torch.nn import functional


class Softmax:
    is_exclusive = True  # whether each image has exactly one class

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def compute_logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp_min(1e-30).log()

    def compute_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        """Compute each sample's negative log-likelihood."""
        return functional.cross_entropy(logits, target, reduction="none")

    def compute_risks(self, probabilities: Tensor) -> Tensor:
        """Combine the probabilities of the positive classes into one value for each image."""
        return probabilities.sum(1)


class Sigmoid:
    is_exclusive = False

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def compute_logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp_min(1e-30).log() - (1 - probabilities).clamp_min(1e-7).log()

    def compute_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        target = target.to(logits.dtype).clamp_min(0)
        return functional.binary_cross_entropy_with_logits(logits, target, reduction="none").sum(1)

    def compute_risks(self, probabilities: Tensor) -> Tensor:
        return probabilities.amax(1)


Activation = Softmax | Sigmoid
