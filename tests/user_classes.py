"""What a user might write beside their config, and callbacks that stop a run at a chosen moment."""

import os
import signal
from pathlib import Path

import albumentations
import torch
from lightning.pytorch import Callback
from torch.nn import functional

from datamodules import Noise
from lightning_modules import NoisyClassifier
from losses import GCELoss


class SmoothedLoss(torch.nn.Module):
    def __init__(self, amount: float = 0.1):
        super().__init__()
        self.amount = amount

    def forward(self, logits, target, epoch):
        return functional.cross_entropy(logits, target, label_smoothing=self.amount / (1 + epoch))


def plain_function(logits, target):
    return functional.cross_entropy(logits, target)


def agreed_only(logits, target, held_out):
    assert held_out.shape == logits.shape and torch.allclose(held_out.sum(1), torch.ones(()))
    return (functional.cross_entropy(logits, target, reduction="none") * (held_out.argmax(1) == target)).mean()


def float32_only(logits, target, features):
    assert logits.dtype == features.dtype == (features @ features.T).dtype == torch.float32
    return functional.cross_entropy(logits, target)


def only_class_five(logits, target):
    assert (target == 5).all()
    return functional.cross_entropy(logits, target)


def nan_in_second_epoch(logits, target, epoch):
    return functional.cross_entropy(logits, target) * (torch.nan if epoch == 1 else 1)


class AllToFirstClass(Noise):
    def transition_matrix(self, classes):
        return torch.eye(len(classes))[[0] * len(classes)].numpy()


class Interrupt(Callback):
    """Acts where STOP_AT says: `signal epoch batch rank`. An uninterrupted run then has the same config."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        name, *position = os.environ.get("STOP_AT", "none").split()
        if list(map(int, position)) == [trainer.current_epoch, batch_idx, trainer.global_rank]:
            trainer.strategy.checkpoint_io.teardown()  # the last epoch's file is on disk
            if name == "raise":
                raise KeyboardInterrupt
            os.kill(os.getpid(), getattr(signal, name))


class SaveEachRank(Callback):
    def on_train_end(self, trainer, module):
        torch.save(module.state_dict(), Path(trainer.default_root_dir) / f"rank{trainer.global_rank}.pt")


class CentreLoss(torch.nn.Module):
    """Has parameters, and takes features and a second view. The centres are unused in the first epoch."""

    def setup(self, num_samples, num_classes, num_features):
        self.centres = torch.nn.Parameter(torch.zeros(num_classes, num_features))

    def forward(self, logits, target, epoch, features, other_logits):
        assert not logits.equal(other_logits)
        value = functional.cross_entropy(logits, target) + 0.1 * functional.mse_loss(logits, other_logits)
        return value + 0.1 * functional.mse_loss(features, self.centres[target]) if epoch else value


class Flooding(NoisyClassifier):
    """Changes only the training step, as most methods do."""

    def __init__(self, *args, level: float = 0.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.save_hyperparameters()
        self.level = level

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)["loss"]
        self.log("train/level", self.level, on_step=False, on_epoch=True, batch_size=1)
        return (loss - self.level).abs() + self.level


class Tempered(NoisyClassifier):
    def __init__(self, *args, temperature: float = 1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.temperature = temperature

    def forward(self, images):
        return super().forward(images) / self.temperature


class OnlyClass(torch.utils.data.Sampler):
    """Draws from a generator of its own."""

    def __init__(self, labels, number: int = 0):
        self.rows = (labels == number).nonzero()[:, 0]
        self.generator = torch.Generator().manual_seed(1)

    def __iter__(self):
        return iter(self.rows[torch.randint(len(self.rows), (64,), generator=self.generator)].tolist())


class FixedSettings(NoisyClassifier):
    """Has defaults of its own, fixes the loss and the backbone, and logs when an epoch ends."""

    def __init__(self, *args, mixup: float = 0.4, **kwargs):
        super().__init__(*args, mixup=mixup, loss=GCELoss(), backbone="test_resnet", **kwargs)

    def on_train_epoch_end(self):
        self.log("train/epoch_again", float(self.current_epoch))


class UnscaledBlend(NoisyClassifier):
    def training_step(self, batch, batch_idx):
        inputs = batch["inputs"]
        return super().training_step(batch | {"inputs": 0.5 * inputs + 0.5 * inputs.flip(0)}, batch_idx)


class Mirrored(NoisyClassifier):
    def forward(self, images):
        return (super().forward(images) + super().forward(images.flip(-1))) / 2


class Inverted(NoisyClassifier):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"inputs": 255 - batch["inputs"]}


class Darken(albumentations.ImageOnlyTransform):
    def __init__(self, strength: float = 0.5, p: float = 1.0):
        super().__init__(p=p)
        self.factor = 1 - strength

    def apply(self, image, **params):
        return (image * self.factor).astype("uint8")
