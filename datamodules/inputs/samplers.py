"""Which rows make up each batch on each rank.

Both samplers are ``DistributedSampler``s, so that no Trainer divides their batches among the ranks a second time.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DistributedSampler, Sampler

from noisyderm.errors import InputError
from noisyderm.estimation.ensembles import split_indices

SamplerCallable = Callable[[Tensor], Sampler]

_REPEAT_SEED_OFFSET = 1_000_003  # a prime, so that a repeated row also gets another cached view


@dataclass
class BatchPlan:
    rows: np.ndarray
    augmentation_seeds: np.ndarray | None = None  # one for each row; None in evaluation


class SampledOrders:
    """Each epoch's order under a user's sampler. It is the same on every rank, and after a resume."""

    def __init__(self, factory: SamplerCallable, labels: Tensor, seed: int) -> None:
        self.seed = seed
        self.row_count = len(labels)
        self.epochs_drawn = 0
        with isolate_rng(include_cuda=False):
            self._seed_generators()
            self.sampler = factory(labels)
        self.order = self._draw_order()
        self.length = len(self.order)

    def _seed_generators(self) -> None:
        seed = int(np.random.SeedSequence([self.seed, self.epochs_drawn]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)

    def _draw_order(self) -> np.ndarray:
        with isolate_rng(include_cuda=False):
            self._seed_generators()
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(self.epochs_drawn)
            order = np.fromiter(self.sampler, np.int64)
        if not len(order) or order.min() < 0 or order.max() >= self.row_count:
            raise InputError(f"data.sampler must yield indices into the training set, from 0 to {self.row_count - 1}")
        self.epochs_drawn += 1
        return order

    def __call__(self, epoch: int) -> np.ndarray:
        while self.epochs_drawn <= epoch:  # earlier epochs too: the sampler may have a generator of its own
            self.order = self._draw_order()
        if len(self.order) != self.length:
            raise InputError(f"data.sampler yields {len(self.order)} rows in one epoch and {self.length} in another")
        return self.order


class TrainBatchSampler(DistributedSampler[BatchPlan]):
    """Global batches that depend on the seed and epoch alone; each rank loads an equal slice of each.

    The remainder is left out of an epoch, so that all batches have one shape.
    """

    def __init__(
        self, row_count: int, batch_size: int, seed: int, rank: int, world_size: int, orders: SampledOrders | None
    ) -> None:
        super().__init__(range(row_count), world_size, rank, seed=seed)  # type: ignore[arg-type]
        if batch_size % world_size:
            raise InputError(f"batch_size is the global batch: {batch_size} does not divide among {world_size} devices")
        self.row_count = row_count
        self.orders = orders
        self.length = row_count if orders is None else orders.length
        self.batch_size = min(batch_size, self.length - self.length % world_size)

    def __len__(self) -> int:
        return self.length // self.batch_size

    def __iter__(self) -> Iterator[BatchPlan]:
        rng = np.random.default_rng([self.seed, self.epoch])
        order = rng.permutation(self.row_count) if self.orders is None else self.orders(self.epoch)
        repeats = pd.Series(order).groupby(order).cumcount().to_numpy()
        seeds = rng.spawn(1)[0].integers(2**62, size=self.row_count)[order] + _REPEAT_SEED_OFFSET * repeats
        indices = np.arange(len(self) * self.batch_size).reshape(len(self), self.num_replicas, -1)[:, self.rank]
        return (BatchPlan(order[batch], seeds[batch]) for batch in indices)


class EvaluationBatchSampler(DistributedSampler[BatchPlan]):
    """Assigns whole batches to the ranks, so that each batch is computed as on one device.

    Every rank gets one at least, and with ``even`` all get equally many: some batches are then assigned twice.
    """

    def __init__(self, row_count: int, batch_size: int, rank: int = 0, world_size: int = 1, even: bool = True) -> None:
        super().__init__(range(row_count), world_size, rank, shuffle=False)  # type: ignore[arg-type]
        batches = split_indices(row_count, batch_size)
        batch_count = -(-len(batches) // world_size) * world_size if even else max(len(batches), world_size)
        self.plans = [BatchPlan(batches[index % len(batches)]) for index in range(rank, batch_count, world_size)]

    def __len__(self) -> int:
        return len(self.plans)

    def __iter__(self) -> Iterator[BatchPlan]:
        return iter(self.plans)
