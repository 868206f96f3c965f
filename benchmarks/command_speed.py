"""Benchmarks of the commands other than fine-tuning."""

import contextlib
import cProfile
import io
import itertools
import json
import pstats
import shutil
from pathlib import Path
from typing import Any

import torch

import cli
from benchmarks.harness import (
    ROOT,
    TableRows,
    build_data_options,
    create_random_weights,
    measure_seconds,
    read_only_result,
    run_command,
    write_copies,
)
from datamodules import ImageFolderDataModule
from datamodules.inputs.features import load_features
from lightning_modules import hardware
from lightning_modules.networks.feature_extractor import create_extractor
from studies.attack.command import attack_run
from studies.prediction import Predictor

_CONFIG_OPTIONS = ["--config", ROOT / "configs/own-images.yaml"]


def _run_silently(*arguments: Any) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        cli.main(list(map(str, arguments)))


def _create_frozen_run(images: Path, work_directory: Path) -> Path:
    options = [
        *_CONFIG_OPTIONS,
        *build_data_options(images),
        *create_random_weights("vit_small_patch14_dinov2", work_directory),
    ]
    _run_silently("fit", *options, "--trainer.max_epochs=1", f"--trainer.default_root_dir={work_directory / 'runs'}")
    return read_only_result(work_directory / "runs")[0]


def _measure_bare_inference(predictor: Predictor, image: Path, image_count: int) -> float:
    """Return the network's images per second on one batch that is already on the device."""
    device = hardware.select_device()
    batch_size = hardware.get_inference_batch_size(device, predictor.pipeline.size)
    batch = predictor.prepare(image).repeat(batch_size, 1, 1, 1).to(device)

    def run_batches(batch_count: int) -> None:
        for _ in range(batch_count):
            logits = predictor.model(batch)
        logits.cpu()  # waits for the device

    batch_count = image_count // batch_size
    with torch.inference_mode(), hardware.create_autocast(device, hardware.select_precision(device.type)):
        run_batches(1)
        return batch_count * batch_size / measure_seconds(run_batches, batch_count)


def measure_inference(sources: list[bytes], work_directory: Path) -> TableRows:
    """Time the default frozen recipe. Rates exclude starting Python and loading the model."""
    device = hardware.select_device()
    precision = hardware.select_precision(device.type)
    image_count = 10_000 if device.type == "cuda" else 480
    small = write_copies(sources, 64, work_directory / "small")
    large = write_copies(sources[::-1], 64 + image_count, work_directory / "large")
    checkpoint = _create_frozen_run(small, work_directory) / "checkpoints/last.ckpt"
    predictor = Predictor(checkpoint, device.type)
    bare_rate = _measure_bare_inference(predictor, next(small.rglob("*.jpg")), image_count)

    data = ImageFolderDataModule(str(large), image_size=predictor.pipeline.size, join_copies=False)
    data.build_caches(None)
    extractor = create_extractor(predictor.model.network, device, precision, allow_int8=True)  # as in the recipe
    rate = len(data.table) / measure_seconds(load_features, data.table, predictor.pipeline, extractor, 2)
    name = f"feature cache, two views, {extractor.cache_key_fields['precision']}"
    yield name, f"{rate:,.1f} images/s", f"{rate / bare_rate:.0%} of the bare network in {precision}"

    def time_prediction(images: Path) -> float:
        options = ["--ckpt_path", checkpoint, "--images", images, "--out", f"{images}.csv"]
        return measure_seconds(_run_silently, "predict", *options)

    small_seconds = time_prediction(small)
    rate = image_count / (time_prediction(large) - small_seconds)
    yield "`predict`, two views", f"{rate:,.1f} images/s", f"{rate / bare_rate:.0%} of the bare network"
    latency = min(measure_seconds(predictor.classify, image) for image in itertools.islice(small.rglob("*.jpg"), 5))
    yield "`Predictor.classify`, float32", f"{latency * 1000:.0f} ms", ""


def measure_attack(sources: list[bytes], work_directory: Path) -> TableRows:
    run = _create_frozen_run(write_copies(sources, 64, work_directory / "images"), work_directory)
    profile = cProfile.Profile()
    profile.runcall(_run_silently, "attack", run)
    timings = pstats.Stats(profile).stats  # type: ignore[attr-defined]
    cumulative = {(Path(file).name, name): timing[3] for (file, _, name), timing in timings.items()}
    total_seconds = cumulative["command.py", attack_run.__name__]
    network_fraction = (cumulative["network.py", "predict"] + cumulative["__init__.py", "grad"]) / total_seconds
    image_count = json.loads((run / "attacks.json").read_text())["images"]
    yield f"`attack`, {image_count} images", f"{total_seconds:.0f} s", f"{network_fraction:.0%} inside the network"


def measure_startup(sources: list[bytes], work_directory: Path) -> TableRows:
    yield "`--help`", f"{run_command('--help').seconds:.2f} s", ""
    yield "a mistyped command", f"{run_command('fitt', expected_status=2).seconds:.2f} s", ""


def measure_report(sources: list[bytes], work_directory: Path) -> TableRows:
    """Time ``report`` on copies of one run under other names: 20 losses × 5 noise settings × 5 seeds."""
    options = ["--data.lesions=1000", "--data.image_size=16", "--trainer.max_epochs=12"]
    run_command("fit", "--config", ROOT / "exp.yaml", *options, f"--trainer.default_root_dir={work_directory / 'one'}")
    (run,) = (work_directory / "one").iterdir()
    result = json.loads((run / "result.json").read_text())
    for loss, noise_setting, seed in itertools.product(range(20), range(5), range(5)):
        copy = shutil.copytree(
            run,
            work_directory / f"many/{loss}-{noise_setting}-{seed}",
            ignore=shutil.ignore_patterns("checkpoints", "wandb"),
        )
        renamed = {"loss": f"loss {loss}", "seed": seed, "noise": result["noise"] | {"name": f"noise {noise_setting}"}}
        (copy / "result.json").write_text(json.dumps(result | renamed))
    yield "`report`, 500 runs", f"{run_command('report', work_directory / 'many').seconds:.0f} s", ""
