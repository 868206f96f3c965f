import random
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_modules.batches import get_training_data


def _derive_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


class SeedEachEpoch(Callback):
    """Makes dropout and a loss's random draws depend on the epoch, and not on what this process ran before."""

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0 and (data := get_training_data(trainer)):
            torch.manual_seed(_derive_seed(data.seed, trainer.current_epoch, trainer.global_rank))
            shared_seed = _derive_seed(data.seed, trainer.current_epoch)
            np.random.seed(shared_seed)
            random.seed(shared_seed)
