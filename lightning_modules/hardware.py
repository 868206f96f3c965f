"""Choices that depend on the hardware: device, precision, batch size and threads."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch

Precision = Literal["bf16-mixed", "16-mixed", "32-true"]


def select_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def read_cpu_info() -> dict[str, str]:
    """Parse the first core's entry in /proc/cpuinfo; it is empty outside Linux."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().partition("\n\n")[0].splitlines() if path.exists() else []
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return read_cpu_info().get("model name", platform.machine())


def select_precision(device_type: str) -> Precision:
    if device_type == "cuda":
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    # Without these instructions bf16 is emulated, and several times slower than float32.
    has_native_bf16 = device_type == "cpu" and "avx512_bf16" in read_cpu_info().get("flags", "")
    return "bf16-mixed" if has_native_bf16 else "32-true"


def get_inference_batch_size(device: torch.device, size: tuple[int, int]) -> int:
    """Choose a batch size: large on a GPU, to amortise kernel launches; small on a CPU, to fit its cache."""
    pixel_budget, max_size = (2**23, 512) if device.type == "cuda" else (600_000, 64)
    return max(8, min(pixel_budget // (size[0] * size[1]), max_size))


def create_autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = torch.float16 if precision == "16-mixed" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision.endswith("-mixed"))


@contextmanager
def set_cpu_threads(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def reuse_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, which takes up to a third of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (-1, -3):  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD in malloc.h
            ctypes.CDLL(None).mallopt(setting, 2**30)
