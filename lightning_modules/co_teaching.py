import copy
from typing import Any

from torch import Tensor

from lightning_modules.batches import Batch
from lightning_modules.classifier import NoisyClassifier
from noisyderm.errors import InputError


class CoTeaching(NoisyClassifier):
    """Two networks, each trained on the other's small-loss samples; predictions average their logits.

    Han et al., NeurIPS 2018, https://arxiv.org/abs/1804.06872. Samples are ranked by cross-entropy within the
    global batch, and those that are kept go to ``loss``. Two frozen networks share one backbone.

    Args:
        forget_rate: The final fraction of each batch that is dropped; the paper sets it to the noise rate.
        ramp_epochs: Epochs over which that fraction grows from 0.

    Example:
        >>> model = CoTeaching(["benign", "malignant"], (32, 32), forget_rate=0.3, pretrained=False)
        >>> round(model.kept_share(epoch=5), 2)  # 1 - 0.3 * 5 / 10
        0.85
    """

    def __init__(self, *args: Any, forget_rate: float = 0.2, ramp_epochs: int = 10, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not 0 <= forget_rate < 1:
            raise InputError(f"forget_rate must be in [0, 1), not {forget_rate}")
        if ramp_epochs < 1:
            raise InputError(f"ramp_epochs must be positive, not {ramp_epochs}")
        self.forget_rate = forget_rate
        self.ramp_epochs = ramp_epochs
        self.peer = self.network.twin()
        self.peer_loss = copy.deepcopy(self.loss)

    def kept_share(self, epoch: int) -> float:
        """Return the fraction of each batch that is trained on in ``epoch``."""
        return 1 - self.forget_rate * min(1, epoch / self.ramp_epochs)

    def _select_small_loss(self, step: Batch) -> Tensor:
        losses = self.task.activation.compute_losses(step["logits"].detach(), step["target"])
        return losses.argsort(stable=True)[: max(1, int(self.kept_share(self.current_epoch) * len(losses)))]

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        step = self.run_network(self.network, batch)
        peer_step = self.run_network(self.peer, batch)
        indices = self._select_small_loss(peer_step)
        peer_indices = self._select_small_loss(step)
        result = self.apply_loss(self.loss, {name: rows[indices] for name, rows in step.items()})
        peer_result = self.apply_loss(self.peer_loss, {name: rows[peer_indices] for name, rows in peer_step.items()})
        outputs = {"loss": result["loss"] + peer_result["loss"], "target": step["target"], "index": step.get("index")}
        if result["corrected"] is not None:  # the first network's
            corrected = self.task.encode_soft_targets(result["corrected"])
            outputs["corrected"] = self.task.encode_soft_targets(step["target"]).index_copy(0, indices, corrected)
        return outputs | {"logits": (step["logits"] + peer_step["logits"]).detach() / 2}

    def forward(self, images: Tensor) -> Tensor:
        return (self.network.predict(images) + self.peer.predict(images)) / 2

    def diagnostics(self, epoch: int) -> dict[str, Any]:
        metrics = super().diagnostics(epoch)
        if self.noise_estimate is None:  # a loss that estimates the noise itself sees only the selected samples
            metrics = {name: value for name, value in metrics.items() if not name.startswith("noise_")}
        return metrics | {"kept": self.kept_share(epoch)}
