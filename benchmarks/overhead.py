"""Time that the default fine-tuning spends outside its network. A tiny network on a CPU shows what limits a GPU."""

import json
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import Callback, Trainer
from torch.overrides import TorchFunctionMode

from benchmarks.harness import (
    ROOT,
    TableRows,
    build_data_options,
    create_random_weights,
    run_command,
    shrink_images,
    write_copies,
)

_CONFIG = ROOT / "configs/isic2018.yaml"
_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__"}


class _ReadCounter(TorchFunctionMode):
    """Counts the calls in ``_READS``. On a GPU, each of them synchronises with the device."""

    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += getattr(function, "__name__", "") in _READS
        return function(*args, **kwargs or {})


class PhaseTimer(Callback):
    """Times each phase of ``Trainer.fit``, and counts device reads in the second step of the second epoch."""

    def __init__(self) -> None:
        self.phase_seconds: defaultdict[str, float] = defaultdict(float)
        self.phase = ""
        self.phase_start = 0.0
        self.reads = _ReadCounter()

    def _enter_phase(self, phase: str) -> None:
        now = time.perf_counter()
        self.phase_seconds[self.phase] += now - self.phase_start
        self.phase = phase
        self.phase_start = now

    def on_fit_start(self, *_: Any) -> None:
        self._enter_phase("start")

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self._enter_phase("steps")
        if module.optimization.compile:  # a function mode would cause another trace
            return
        if (trainer.current_epoch, batch_idx) == (1, 1):
            self.reads.__enter__()
        elif (trainer.current_epoch, batch_idx) == (1, 2):
            self.reads.__exit__(None, None, None)

    def on_validation_start(self, *_: Any) -> None:
        self._enter_phase("validation")

    def on_validation_end(self, *_: Any) -> None:
        self._enter_phase("between")

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self._enter_phase("")
        counters = torch._dynamo.utils.counters
        metrics = dict(self.phase_seconds, reads=self.reads.count, graphs=counters["stats"]["unique_graphs"])
        metrics["built"] = counters["inductor"]["fxgraph_cache_miss"]
        Path(trainer.default_root_dir).mkdir(exist_ok=True)
        Path(trainer.default_root_dir, "phases.json").write_text(json.dumps(metrics))


def _time_phases(out: Path, *command: Any) -> dict[str, float]:
    output_options = ["--out", out] if command[0] == "sweep" else [f"--trainer.default_root_dir={out}"]
    cost = run_command(*command, *output_options, f"--trainer.callbacks=[{__name__}.PhaseTimer]")
    (path,) = out.rglob("phases.json")
    return json.loads(path.read_text()) | {"total": cost.seconds}


def _format_phases(metrics: dict[str, float]) -> tuple[str, str]:
    outside = f"{metrics['total'] - metrics['steps']:.1f} of {metrics['total']:.1f} s outside steps"
    return outside, f"validation {metrics['validation']:.1f} s, between epochs {metrics['between']:.1f} s"


def measure_overhead(sources: list[bytes], work_directory: Path) -> TableRows:
    images = shrink_images(sources)
    large_data = build_data_options(write_copies(images, 11_800, work_directory / "large-data"))
    small_data = build_data_options(write_copies(images, 64, work_directory / "small-data"))
    tiny = [*create_random_weights("test_vit", work_directory), "--model.layers=[0]", "--model.held_out_layers=[0]"]
    tiny += [*large_data, "--data.image_size=32", "--trainer.limit_train_batches=4"]
    fit = ["fit", "--config", _CONFIG]
    run_command(*fit, *tiny, "--trainer.fast_dev_run=1")  # builds the caches
    metrics = _time_phases(work_directory / "tiny", *fit, *tiny)
    yield "a tiny network, 11,800 images, 15 short epochs", *_format_phases(metrics)
    yield "values read back from the device in a step", str(metrics["reads"]), ""

    vit = create_random_weights("vit_small_patch14_dinov2", work_directory)
    vit += [*small_data, "--data.image_size=14", "--data.batch_size=16"]
    yield "ViT-S on 64 images, for its checkpoints", *_format_phases(_time_phases(work_directory / "vit", *fit, *vit))

    short = [*tiny, "--trainer.max_epochs=2", "--data.num_workers=2"]
    study_file = work_directory / "study.yaml"
    study_file.write_text(yaml.safe_dump({"base": str(_CONFIG), "axes": {"seed_everything": [0]}}))
    fit_start = _time_phases(work_directory / "fit", *fit, *short)["start"]
    trial_start = _time_phases(work_directory / "trial", "sweep", study_file, *short)["start"]
    yield "to the first step, with two workers", f"{trial_start:.2f} s in a sweep", f"{fit_start:.2f} s in `fit`"

    for ordinal in ("first", "second"):
        metrics = _time_phases(work_directory / ordinal, *fit, *tiny, "--trainer.max_epochs=3", "--model.compile=true")
        graphs = f"{metrics['graphs']} traced, {metrics['built']} built"
        yield f"compiled, {ordinal} run", f"{metrics['steps']:.0f} s in steps", graphs
