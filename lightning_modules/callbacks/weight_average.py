from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_modules.networks.network import find_networks


class WeightAverage(Callback):
    """An exponential moving average of the networks' weights, for validation, checkpoints and testing.

    The average is swapped into the networks from the end of an epoch's training to the next step, so a
    checkpoint's ``state_dict`` is the average and this callback's state is the trained weights. Lightning's
    own callback copies and averages the whole module, a frozen backbone and the loss's state included.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.live: list[Tensor] = []
        self.shadow: list[Tensor] = []
        self.is_swapped = False
        self.averaged_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.decay:
            return
        states = [network.get_trained_state() for network in find_networks(pl_module).values()]
        self.live = [tensor for state in states for tensor in state.values() if tensor.is_floating_point()]
        stored = self.shadow or self.live
        self.shadow = [torch.empty_like(live).copy_(tensor) for live, tensor in zip(self.live, stored, strict=True)]
        self.averaged_step = trainer.global_step

    def _use_average(self, enabled: bool) -> None:
        if self.is_swapped != enabled and self.live:
            for live, shadow in zip(self.live, self.shadow, strict=True):
                temporary = live.clone()
                live.copy_(shadow)
                shadow.copy_(temporary)
            self.is_swapped = enabled

    def on_train_batch_start(self, *_: Any) -> None:
        self._use_average(False)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not self.decay or trainer.global_step == self.averaged_step:  # gradients may still be accumulating
            return
        self.averaged_step = trainer.global_step
        # The decay starts lower, or the average would retain the initial weights.
        decay = min(self.decay, (1 + trainer.global_step) / (10 + trainer.global_step))
        torch._foreach_lerp_(self.shadow, self.live, 1 - decay)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._use_average(True)

    on_train_epoch_end = on_validation_start

    def state_dict(self) -> dict[str, Any]:
        self._use_average(True)  # for a checkpoint taken inside an epoch, whose tensors are the live ones
        return {"aside": self.shadow, "swapped": self.is_swapped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.shadow = state_dict["aside"]
        self.is_swapped = state_dict["swapped"]
