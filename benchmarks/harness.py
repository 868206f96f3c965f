"""Input generation and timing for the benchmarks."""

import io
import itertools
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import timm
from PIL import Image
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parent.parent

TableRows = Iterator[tuple[str, str, str]]  # what, measured, comparison


class CommandCost(NamedTuple):
    seconds: float
    gigabytes: float  # peak anonymous memory, which excludes shared memory-mapped files


def write_copies(sources: list[bytes], count: int, directory: Path) -> Path:
    """Write ``count`` JPEG files into seven class directories. Trailing bytes give each file another digest."""
    for number, content in zip(range(count), itertools.cycle(sources)):
        path = directory / f"class{number % 7}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content + str(number).encode())
    return directory


def shrink_images(sources: list[bytes]) -> list[bytes]:
    """Resize the images to 64×48, for benchmarks in which decoding must not dominate."""
    small = []
    for source in sources:
        content = io.BytesIO()
        Image.open(io.BytesIO(source)).resize((64, 48)).save(content, "JPEG")
        small.append(content.getvalue())
    return small


def create_random_weights(backbone: str, work_directory: Path) -> list[str]:
    """Save random weights, which run as fast as pretrained ones without a download, and return their CLI options."""
    path = work_directory / f"{backbone}.safetensors"
    save_file(timm.create_model(backbone).state_dict(), path)
    return [f"--model.backbone={backbone}", f"--model.pretrained={path}"]


def read_only_result(directory: Path) -> tuple[Path, dict[str, Any]]:
    """Return the only run directory under ``directory``, and its result.json."""
    (path,) = directory.rglob("result.json")
    return path.parent, json.loads(path.read_text())


def read_steady_throughput(run: Path) -> float:
    """Return the images per second in a run's training steps, after its first epoch."""
    return pd.read_csv(run / "metrics.csv")["train/images_per_second"][1:].median()


def count_trained_images(run: Path, result: dict[str, Any], batch_size: int) -> int:
    steps_per_epoch = sum(result["data"]["counts"]["train"]) // batch_size
    return steps_per_epoch * batch_size * len(pd.read_csv(run / "metrics.csv"))


def run_in_new_process(function: Callable, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_seconds(function: Callable, *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def run_command(*arguments: Any, expected_status: int = 0) -> CommandCost:
    """Run a CLI command in a subprocess, and return its wall time and peak memory."""
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, str(ROOT / "cli.py"), *map(str, arguments)]
        peak_kilobytes = 0
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        while process.poll() is None:
            with suppress(OSError, IndexError):
                kilobytes = Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0]
                peak_kilobytes = max(peak_kilobytes, int(kilobytes))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
        if process.returncode != expected_status:
            output.seek(0)
            raise RuntimeError(output.read())
    return CommandCost(time.perf_counter() - started, peak_kilobytes / 1e6)


def build_data_options(root: Path, *extra: str) -> list[str]:
    """Return the data options for ``write_copies``' images, which ``join_copies`` would merge into a few groups."""
    return ["--data=datamodules.ImageFolderDataModule", f"--data.root={root}", "--data.join_copies=false", *extra]
