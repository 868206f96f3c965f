import torch
from torch import Tensor
from torch.nn import functional

from losses.base import ReducedLoss, Reduction, check_input, check_setup, gather_target
from losses.forward_correction import compute_forward_corrected_loss
from losses.smoothing import MIN_NOISE_RATE, create_symmetric_matrix, rescale_class_rates, smooth_transition_matrix

# The predictions are in-sample: at an inverse temperature of 1 they explain the given labels with no noise at all.
_INVERSE_TEMPERATURES = (2, 3, 4.5)
# A small class's labels are memorised, so it looks too clean: its noise rate is at least this times the overall rate.
_MIN_RELATIVE_RATE = 0.6
_PSEUDO_COUNTS = (10,)
_EM_ITERATIONS = 20


def _run_em(scores: Tensor, given: Tensor) -> tuple[float, Tensor, Tensor]:
    """Maximise the likelihood of ``given``, with a weight on each class; return its log, the matrix and posterior."""
    one_hot = functional.one_hot(given, scores.shape[1]).double()
    matrix = create_symmetric_matrix(0.3, scores.shape[1])
    class_weights = torch.ones_like(scores[0])
    for _ in range(_EM_ITERATIONS):
        prior = functional.normalize(scores * class_weights, p=1, eps=0)
        joint = prior * (one_hot @ matrix.T)
        posterior = functional.normalize(joint, p=1, eps=0)
        counts = posterior.T @ one_hot
        min_rate = _MIN_RELATIVE_RATE * (1 - counts.trace() / counts.sum()).clamp_min(MIN_NOISE_RATE)
        matrix = rescale_class_rates(smooth_transition_matrix(counts, _PSEUDO_COUNTS), min_rate.maximum)
        class_weights = class_weights * (posterior.sum(0) + 1) / (prior.sum(0) + 1)
    return joint.sum(1).log().sum().item(), matrix, posterior


class NoiseAdaptiveLoss(ReducedLoss):
    """Forward correction through a transition matrix that it estimates during training, from the given labels.

    It starts as cross-entropy and keeps a running mean of each sample's predictions. Before each later
    epoch it fits the matrix to those means. On clean labels the matrix stays near the identity.
    The noise rate is underestimated, more so the longer a network trains; ``HeldOutLoss`` has no such bias.

    Args:
        warmup_epochs: Epochs of plain cross-entropy: one for a head on good features, several for a whole network.
        momentum: Fraction of a sample's running mean that is kept at each update.
        estimate_epochs: Keep the matrix fixed after this many estimates, before a large network has
            memorised the wrong labels; by default it is never fixed.

    Example:
        >>> loss = NoiseAdaptiveLoss()
        >>> loss.setup(num_samples=1, num_classes=2)
        >>> logits, target = torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0])
        >>> loss(logits, target, epoch=0, index=torch.tensor([0]))  # -ln 0.8 during the warm-up
        tensor(0.2231)
    """

    activation = "softmax"
    memory: Tensor
    given: Tensor
    matrix: Tensor
    rate: Tensor

    def __init__(
        self,
        warmup_epochs: int = 1,
        momentum: float = 0.8,
        estimate_epochs: int | None = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(reduction)
        check_input(0 <= momentum < 1, f"NoiseAdaptiveLoss requires momentum in [0, 1); got {momentum}")
        self.warmup_epochs = warmup_epochs
        self.momentum = momentum
        self.estimate_epochs = estimate_epochs
        # Not saved: runs resume between epochs, where the next step estimates anyway.
        self.last_update_epoch = -1

    def setup(self, num_samples: int, num_classes: int) -> None:
        self.register_buffer("memory", torch.zeros(num_samples, num_classes))
        self.register_buffer("given", torch.full((num_samples,), -1))
        self.register_buffer("matrix", torch.eye(num_classes))
        self.register_buffer("rate", torch.zeros(()))

    def diagnostics(self, epoch: int) -> dict[str, Tensor]:
        check_setup(self, "rate")
        return {"noise_rate": self.rate, "noise_matrix": self.matrix} if self.rate > 0 else {}  # none in the warm-up

    def _update_matrix(self) -> None:
        """Run EM at the most likely inverse temperature, on the CPU in float64 so that all ranks agree."""
        if (is_seen := self.given >= 0).any():
            probs = self.memory[is_seen].cpu().double().clamp_min(1e-30)
            given = self.given[is_seen].cpu()
            results = (_run_em(probs**exponent, given) for exponent in _INVERSE_TEMPERATURES)
            _, matrix, posterior = max(results, key=lambda result: result[0])
            self.matrix.copy_(matrix)
            self.rate.copy_(1 - gather_target(posterior, given).mean())

    def forward(self, logits: Tensor, target: Tensor, epoch: int, index: Tensor) -> Tensor:
        check_setup(self, "memory")
        max_updates = torch.inf if self.estimate_epochs is None else self.estimate_epochs
        if epoch != self.last_update_epoch and 0 <= epoch - self.warmup_epochs < max_updates:
            self.last_update_epoch = epoch
            self._update_matrix()
        probs = logits.float().softmax(1)
        self.memory[index] = self.memory[index].lerp(probs.detach(), 1 - self.momentum)
        self.given[index] = target if target.dim() == 1 else target.argmax(1)
        return self.reduce_losses(compute_forward_corrected_loss(probs, target, self.matrix))
