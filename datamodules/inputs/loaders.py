"""DataLoaders configured for the device and the available cores."""

import os
import sys

import torch
from joblib import cpu_count
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from datamodules.inputs.batches import Batches, FeatureBatches
from datamodules.inputs.samplers import BatchPlan, EvaluationBatchSampler, TrainBatchSampler

Plans = TrainBatchSampler | EvaluationBatchSampler | list[BatchPlan]

_MIN_BATCHES_PER_WORKER = 2  # for fewer, starting a worker takes longer than its work


def get_rank_and_world_size(trainer: Trainer | None) -> tuple[int, int]:
    return (trainer.global_rank, trainer.world_size) if trainer else (0, 1)


def get_rank_core_count(devices: int) -> int:
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # srun has already divided the cores
        return min(cpu_count(), int(os.environ.get("SLURM_CPUS_PER_TASK", cpu_count())))
    return cpu_count() // devices


def create_loader(
    batches: Batches, plans: Plans, target: Trainer | torch.device | None, workers: int | None, max_workers: int
) -> DataLoader:
    """Create a loader. Unless ``workers`` is given, images for a GPU get the spare cores, up to ``max_workers``."""
    device = target.strategy.root_device if isinstance(target, Trainer) else target
    devices = target.num_devices if isinstance(target, Trainer) else 1
    on_gpu = device is not None and device.type == "cuda"
    if workers is None:
        needs_workers = on_gpu and not isinstance(batches, FeatureBatches)
        limit = min(get_rank_core_count(devices) - 1, max_workers, len(plans) // _MIN_BATCHES_PER_WORKER)
        workers = max(0, limit) if needs_workers else 0
    return DataLoader(
        batches,
        batch_size=None,
        sampler=plans,
        num_workers=workers,
        persistent_workers=workers > 0,
        # Under a sweep's forkserver, each worker would import torch afresh.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        pin_memory=on_gpu,
        generator=torch.Generator(),  # so that the global generator serves dropout alone
    )
