from typing import Any

from torch import Tensor
from torch.nn import functional

from losses.base import PROBABILITY_FLOOR, ReducedLoss, Reduction, check_input
from losses.calling import Loss, LossCall, LossOutput, pack_output, transform_other_logits


class SparseRegularization(ReducedLoss):
    """Any loss on sharpened logits, plus ``lambda * sum(softmax ** p)``.

    Zhou et al., ICCV 2021, https://arxiv.org/abs/2108.00192.

    Args:
        loss: The loss to regularise.
        tau: Temperature; it divides the logits in both terms.
        p: Exponent of the penalty, in (0, 1].
        lambda0: Weight of the penalty in epoch 0.
        rho: Factor by which the weight grows.
        every: Epochs between two such steps.
        normalize: Scale each row of logits to unit length first.
        reduction: How the penalties are reduced; by default, with the reduction of ``loss``.

    Example:
        >>> loss = SparseRegularization(torch.nn.CrossEntropyLoss())
        >>> loss(torch.zeros(1, 2), torch.tensor([0]), epoch=0)  # -ln 0.5 + 5 * (0.5 ** 0.1 + 0.5 ** 0.1)
        tensor(10.0235)
    """

    activation = "softmax"

    def __init__(
        self,
        loss: Loss,
        tau: float = 0.5,
        p: float = 0.1,
        lambda0: float = 5.0,
        rho: float = 1.005,
        every: int = 1,
        normalize: bool = False,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(reduction or getattr(loss, "reduction", "mean"))
        check_input(tau > 0, f"SparseRegularization requires tau > 0; got {tau}")
        check_input(0 < p <= 1, f"SparseRegularization requires p in (0, 1]; got {p}")
        check_input(every >= 1, f"SparseRegularization requires every >= 1; got {every}")
        self.loss = LossCall(loss)
        self.tau = tau
        self.p = p
        self.normalize = normalize
        self.lambda0 = lambda0
        self.rho = rho
        self.every = every

    def compute_lambda(self, epoch: int) -> float:
        return self.lambda0 * self.rho ** (epoch // self.every)

    def diagnostics(self, epoch: int) -> dict[str, float]:
        return {"lambda": self.compute_lambda(epoch)}

    def _sharpen_logits(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        return (functional.normalize(logits, dim=1) if self.normalize else logits) / self.tau

    def forward(self, logits: Tensor, target: Tensor, epoch: int, **context: Any) -> LossOutput:
        sharpened = self._sharpen_logits(logits)
        context = transform_other_logits(self._sharpen_logits, context)
        value, corrected = self.loss(sharpened, target, epoch=epoch, **context)
        penalty = (sharpened.softmax(1).clamp_min(PROBABILITY_FLOOR) ** self.p).sum(1)
        return pack_output(value + self.compute_lambda(epoch) * self.reduce_losses(penalty), corrected)
