"""Data sets whose items are whole batches."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from datamodules.inputs.samplers import BatchPlan
from noisyderm.images.augmentation import Pipeline
from noisyderm.images.decoding import decode_images
from noisyderm.io.array_cache import CachedArrays
from noisyderm.io.files import DataFile


def stack_images(images: list[np.ndarray]) -> Tensor:
    """Stack images as uint8, shaped (batch, channel, height, width) and laid out channels-last."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


@dataclass
class Batches(Dataset[dict[str, Tensor]]):
    """One split, indexed by plan: ``inputs``, ``target``, ``index`` and, on request, ``other_inputs``."""

    targets: np.ndarray
    second_view: bool = field(default=False, kw_only=True)
    extra: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)  # a row for each image

    def __getitem__(self, plan: BatchPlan) -> dict[str, Tensor]:
        batch = {
            "inputs": self.read_inputs(plan.rows, plan.augmentation_seeds),
            "target": torch.from_numpy(self.targets[plan.rows]),
            "index": torch.from_numpy(plan.rows.copy()),
        }
        batch |= {name: torch.from_numpy(values[plan.rows]) for name, values in self.extra.items()}
        if self.second_view and plan.augmentation_seeds is not None:
            batch["other_inputs"] = self.read_inputs(plan.rows, plan.augmentation_seeds + 1)
        return batch

    def read_inputs(self, rows: np.ndarray, seeds: np.ndarray | None) -> Tensor:
        raise NotImplementedError


@dataclass
class ImageBatches(Batches):
    images: CachedArrays
    pipeline: Pipeline

    def read_inputs(self, rows: np.ndarray, seeds: np.ndarray | None) -> Tensor:
        pairs = zip(rows, [0] * len(rows) if seeds is None else seeds.tolist(), strict=True)
        return stack_images([self.pipeline(self.images[row], seed) for row, seed in pairs])


@dataclass
class FeatureBatches(Batches):
    """Training takes one view of each image, (batch, feature); evaluation all, (batch, view, feature)."""

    features: CachedArrays  # all rows in view 0, then in view 1, ...

    def read_inputs(self, rows: np.ndarray, seeds: np.ndarray | None) -> Tensor:
        table, indices = self.features.as_table
        by_view = indices.reshape(-1, len(self.targets))[:, rows]
        selected = by_view.T if seeds is None else by_view[seeds % len(by_view), np.arange(len(rows))]
        return torch.from_numpy(table[selected, 0, 0]).float()  # bf16 autocast rejects the stored float16


@dataclass
class FileBatches(Batches):
    """Decodes on demand: images that are read once are not worth caching."""

    files: list[DataFile]
    pipeline: Pipeline

    def read_inputs(self, rows: np.ndarray, seeds: np.ndarray | None) -> Tensor:
        files = [self.files[row] for row in rows]
        images = decode_images(files, self.pipeline.size, self.pipeline.bit_depth)
        return stack_images([self.pipeline(pixels) for pixels in images])
