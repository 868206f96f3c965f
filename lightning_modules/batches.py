"""Adapters for the classifier's data: our data modules, or plain DataLoaders and their batches."""

from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from noisyderm.contracts import TrainingData
from noisyderm.errors import InputError

Batch = dict[str, Tensor]  # inputs and, if known, target, index, other_inputs, held_out and likelihood


def get_training_data(trainer: Trainer) -> TrainingData | None:
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, TrainingData) else None


def convert_batch(batch: Any, include_index: bool) -> Batch:
    """Convert what a plain DataLoader yields, images, (images, labels) or (images, labels, rows), to a dict."""
    if isinstance(batch, Tensor):
        return {"inputs": batch}
    if isinstance(batch, tuple | list) and 1 <= len(batch) <= 3:
        names = ("inputs", "target", "index") if include_index else ("inputs", "target")  # ignore a third item
        return dict(zip(names, batch, strict=False))
    if isinstance(batch, dict) and "inputs" in batch:
        return batch
    expected = "(images, labels), (images, labels, rows), or a dict with inputs and target"
    raise InputError(f"A batch must be {expected}, not {type(batch).__name__}")


def check_pixels(inputs: Tensor) -> None:
    if inputs.dim() == 4 and inputs.is_floating_point() and not -0.1 <= inputs.min() <= inputs.max() <= 1.1:
        actual = f"[{inputs.min():.3g}, {inputs.max():.3g}]"
        raise InputError(f"Images must be uint8 or in [0, 1], not in {actual}: remove Normalize, the network does that")
