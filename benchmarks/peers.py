"""Baseline training loops. Each runs in a new process, and returns images per second."""

import itertools
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from timm.data import ImageDataset, create_loader
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from lightning_modules import hardware

CLASS_COUNT = 7
DEVICE = hardware.select_device()
WARMUP_STEPS = 10 if DEVICE.type == "cuda" else 2
TIMED_STEPS = 60 if DEVICE.type == "cuda" else 8


class Workload(NamedTuple):
    backbone: str
    size: tuple[int, int]
    batch_size: int

    @property
    def options(self) -> list[str]:
        """The same sizes as CLI options."""
        return [f"--data.image_size={list(self.size)}", f"--data.batch_size={self.batch_size}"]


def _measure_training(
    workload: Workload, batches: Iterable[tuple[Tensor, Tensor]], tuned: bool, compiled: bool = False
) -> float:
    size: dict[str, Any] = {"img_size": workload.size} if "vit" in workload.backbone else {}
    model: Any = timm.create_model(workload.backbone, num_classes=CLASS_COUNT, **size)
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = model.to(DEVICE, memory_format=layout)
    torch.backends.cudnn.benchmark = tuned
    optimizer = torch.optim.AdamW(model.parameters(), fused=tuned or None)
    forward = torch.compile(model, mode="reduce-overhead") if compiled else model
    precision = hardware.select_precision(DEVICE.type) if tuned else "32-true"
    times = []
    for step, (images, labels) in enumerate(itertools.islice(batches, WARMUP_STEPS + TIMED_STEPS), start=1):
        with hardware.create_autocast(DEVICE, precision):
            logits = forward(images.to(DEVICE, memory_format=layout))
            loss = torch.nn.functional.cross_entropy(logits, labels.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (WARMUP_STEPS, WARMUP_STEPS + TIMED_STEPS):
            loss.item()  # waits for the device
            times.append(time.perf_counter())
    return TIMED_STEPS * workload.batch_size / (times[1] - times[0])


def create_plain_loader(workload: Workload, directory: Path, workers: int) -> DataLoader:
    steps = [
        transforms.RandomResizedCrop(workload.size, scale=(0.4, 1)),
        transforms.RandomRotation(30),
        transforms.RandomHorizontalFlip(),
        transforms.RandomVerticalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    images = datasets.ImageFolder(directory, transforms.Compose(steps))
    return DataLoader(images, workload.batch_size, shuffle=True, num_workers=workers, drop_last=True)


def measure_plain_loop(workload: Workload, directory: Path, workers: int) -> float:
    return _measure_training(workload, create_plain_loader(workload, directory, workers), tuned=False)


def measure_timm_loop(workload: Workload, directory: Path, workers: int) -> float:
    loader = create_loader(
        ImageDataset(str(directory)),
        (3, *workload.size),
        workload.batch_size,
        is_training=True,
        scale=(0.4, 1),
        vflip=0.5,
        color_jitter=0,
        num_workers=workers,
        persistent_workers=False,
        device=DEVICE,
    )
    return _measure_training(workload, loader, tuned=True)


def measure_bare_model(workload: Workload) -> float:
    """Train on one fixed batch, with every optimisation that noisyderm applies."""
    hardware.reuse_freed_memory()
    images = torch.randn(workload.batch_size, 3, *workload.size, device=DEVICE).contiguous(
        memory_format=torch.channels_last
    )
    labels = torch.randint(CLASS_COUNT, (workload.batch_size,), device=DEVICE)
    return _measure_training(workload, itertools.repeat((images, labels)), tuned=True, compiled=DEVICE.type == "cuda")
