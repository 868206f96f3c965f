"""Throughput of ``fit``, its baselines and the input pipeline, and the communication of a DDP step."""

import json
import os
from collections import Counter, deque
from pathlib import Path
from typing import Any

import torch
from joblib import cpu_count
from lightning.pytorch import Callback, Trainer

from benchmarks import peers
from benchmarks.harness import (
    TableRows,
    build_data_options,
    count_trained_images,
    measure_seconds,
    read_only_result,
    read_steady_throughput,
    run_command,
    run_in_new_process,
    write_copies,
)
from datamodules import DataFile, ImageFolderDataModule
from noisyderm.images.decoding import load_cached_images
from noisyderm.io.files import compute_file_digests

_WORKLOAD = peers.Workload("resnet18", (224, 224), 64)


def measure_training(sources: list[bytes], work_directory: Path) -> TableRows:
    directory = write_copies(sources, 700, work_directory / "images")
    options = build_data_options(directory, *_WORKLOAD.options)
    options += [f"--model.backbone={_WORKLOAD.backbone}", "--model.pretrained=false", "--trainer.max_epochs=3"]
    cost = run_command("fit", *options, f"--trainer.default_root_dir={work_directory / 'runs'}")
    run, result = read_only_result(work_directory / "runs")
    fit_rate = read_steady_throughput(run)
    yield f"`fit`, {_WORKLOAD.backbone}, steady", f"{fit_rate:,.0f} images/s", ""
    for name, loop in (("plain loop", peers.measure_plain_loop), ("timm's loader", peers.measure_timm_loop)):
        rate, count = max((run_in_new_process(loop, _WORKLOAD, directory, count), count) for count in {0, cpu_count()})
        yield f"{name}, {count} workers", f"{rate:,.0f} images/s", f"`fit` is {fit_rate / rate:.2f}×"
    bare_rate = run_in_new_process(peers.measure_bare_model, _WORKLOAD)
    yield "bare model", f"{bare_rate:,.0f} images/s", f"`fit` is {fit_rate / bare_rate:.0%}"
    bare_seconds = count_trained_images(run, result, _WORKLOAD.batch_size) / bare_rate
    yield ("`fit`, cold caches", f"{cost.seconds:.0f} s", f"{cost.seconds / bare_seconds:.2f}× the bare model's time")


def _measure_loader_throughputs(directory: Path) -> list[float]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    data = ImageFolderDataModule(
        str(directory), image_size=_WORKLOAD.size, batch_size=_WORKLOAD.batch_size, num_workers=0, join_copies=False
    )
    loaders = [data.train_dataloader(), peers.create_plain_loader(_WORKLOAD, directory, 0)]
    return [
        len(loader) * _WORKLOAD.batch_size / min(measure_seconds(deque, loader, 0) for _ in range(2))
        for loader in loaders
    ]


def measure_loading(sources: list[bytes], work_directory: Path) -> TableRows:
    directory = write_copies(sources, 2000, work_directory / "images")
    files = [DataFile(str(path)) for path in directory.rglob("*.jpg")]
    build = measure_seconds(lambda: load_cached_images(files, compute_file_digests(files), _WORKLOAD.size))
    epoch = measure_seconds(deque, peers.create_plain_loader(_WORKLOAD, directory, cpu_count()), 0)
    yield "image cache, 2,000 images", f"{build:.1f} s", f"{build / epoch:.2f}× a plain epoch's loading on all cores"
    rate, plain_rate = run_in_new_process(_measure_loader_throughputs, directory)
    yield "input pipeline, one core", f"{rate:,.0f} images/s", f"{rate / plain_rate:.1f}× the plain loader"


class CollectiveCounter(Callback):
    """Profiles the fourth step, from its start to the next one's."""

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == 3:
            self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
            self.profile.start()
        elif batch_idx == 4:
            self.profile.stop()
            calls = Counter(event.name for event in self.profile.events() if event.name.startswith("c10d::"))
            gradients = sum(weights.nbytes for weights in module.parameters() if weights.requires_grad)
            metrics = {
                "calls": calls,
                "gradients": gradients,
                "loaded": len(batch["inputs"]),
                "batch": len(batch["inputs"]) * trainer.world_size,
            }
            (Path(trainer.default_root_dir) / f"rank{trainer.global_rank}.json").write_text(json.dumps(metrics))


def measure_ddp_step(sources: list[bytes], work_directory: Path) -> TableRows:
    options = ["--model.backbone=resnet50", "--model.pretrained=false", "--model.loss=losses.NoiseAdaptiveLoss"]
    options += ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.max_epochs=1"]
    options += [f"--trainer.callbacks=[{__name__}.CollectiveCounter]", f"--trainer.default_root_dir={work_directory}"]
    run_command(
        "fit",
        *build_data_options(
            write_copies(sources, 140, work_directory / "images"), "--data.image_size=32", "--data.batch_size=16"
        ),
        *options,
    )
    metrics = json.loads((work_directory / "rank1.json").read_text())
    calls = ", ".join(f"{count} {name.removeprefix('c10d::').strip('_')}" for name, count in metrics["calls"].items())
    yield (
        "a DDP step, resnet50, 2 CPU ranks",
        calls,
        f"{metrics['gradients'] / 1e6:.0f} MB of gradients; {metrics['loaded']} of {metrics['batch']} images per rank",
    )
