import torch
from torch import Tensor

from losses.base import ReducedLoss, Reduction, check_input


class HeldOutLoss(ReducedLoss):
    """Cross-entropy toward each sample's posterior over its true class; docs/method.md derives it.

    The posterior is the given label's ``likelihood`` times a prior from the image. That prior is a geometric mean
    of the network's prediction and of ``held_out``, the out-of-fold probabilities, which keep the network from
    reinforcing its own errors (confirmation bias).

    Args:
        trust: The weight of ``held_out`` in that mean. 1 gives fixed soft targets, and 0 forward correction.

    Example:
        >>> held_out, likelihood = torch.tensor([[0.1, 0.9]]), torch.tensor([[0.75, 0.25]])
        >>> value, targets = HeldOutLoss()(torch.zeros(1, 2), torch.tensor([0]), held_out, likelihood)
        >>> targets  # the image favours class 1 by sqrt(0.9 / 0.1) = 3 to 1, and the label class 0 by 3 to 1
        tensor([[0.5000, 0.5000]])
        >>> value  # -ln 0.5
        tensor(0.6931)
    """

    activation = "softmax"

    def __init__(self, trust: float = 0.5, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        check_input(0 <= trust <= 1, f"HeldOutLoss requires trust in [0, 1]; got {trust}")
        self.trust = trust

    def forward(self, logits: Tensor, target: Tensor, held_out: Tensor, likelihood: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = logits.float().log_softmax(1)
        trust = self.trust if target.dim() == 1 else 1.0  # else it collapses to one label of a mixup target
        log_prior = torch.lerp(log_probs.detach(), held_out.float().clamp_min(1e-30).log(), trust)
        posterior = (log_prior + likelihood.log()).softmax(1)
        return self.reduce_losses(-(posterior * log_probs).sum(1)), posterior
