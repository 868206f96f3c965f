"""An append-only, memory-mapped store of arrays by key, shared by all processes on a machine.

Keys come from content, so a changed image is computed again and no other one is. The index is
replaced only after the data that it names is on disk, so a killed build loses seconds of work.
"""

import errno
import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from noisyderm.io.progress import track_progress
from noisyderm.io.storage import get_cache_root, write_atomically, write_text

logger = logging.getLogger(__name__)

_INDEX_DTYPE = np.dtype([("key", "S32"), ("start", "i8"), ("stop", "i8"), ("shape", "i4", 3)])
_COMMIT_SECONDS = 5

Computation = Callable[[list[int]], Iterator[np.ndarray]]


def compute_digest(content: Any) -> str:
    """Return a 128-bit hex digest of bytes, or of any JSON-serialisable value."""
    if not isinstance(content, bytes):
        content = json.dumps(content, sort_keys=True, default=str).encode()
    return hashlib.sha256(content).hexdigest()[:32]


def read_cached_array(path: Path) -> np.ndarray | None:
    """Read a .npy file; return ``None`` if it is absent or damaged, so that the caller rebuilds it."""
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    except (FileNotFoundError, ValueError, SyntaxError, TokenError):
        return None


class CachedArrays:
    """A read-only sequence of three-dimensional arrays in a cache."""

    def __init__(self, path: Path, dtype: np.dtype, entries: np.ndarray) -> None:
        self.path = path
        self.dtype = dtype
        self.starts = entries["start"]
        self.stops = entries["stop"]
        self.shapes = entries["shape"]

    @cached_property
    def data(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, "r", shape=(int(self.stops.max()),)))

    def __getstate__(self) -> dict[str, Any]:
        # A worker maps the file itself; pickling the map would copy it.
        return {name: value for name, value in self.__dict__.items() if name not in ("data", "as_table")}

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, row: int) -> np.ndarray:
        return self.data[self.starts[row] : self.stops[row]].reshape(self.shapes[row])

    @cached_property
    def as_table(self) -> tuple[np.ndarray, np.ndarray]:
        """For items of equal shape: the whole cache as one array, and this sequence's indices into it."""
        return self.data.reshape(-1, *self.shapes[0]), self.starts // self.shapes[0].prod()


class ArrayCache:
    """One cache directory, named by ``kind`` and by ``key_fields``, the settings that determine its arrays."""

    def __init__(self, kind: str, key_fields: dict[str, Any], dtype: type) -> None:
        self.kind = kind
        self.key_fields = key_fields
        self.dtype: np.dtype = np.dtype(dtype)
        self.directory = get_cache_root() / f"{kind}-{compute_digest(key_fields)[:16]}"
        self.data_path = self.directory / "data.bin"

    def load_or_compute(self, keys: Sequence[str], compute: Computation) -> CachedArrays:
        """Return the arrays for ``keys``. ``compute(key_indices)`` yields the missing ones, singly or stacked."""
        requested = [key.encode() for key in keys]
        index = self._read_index()
        if _find_missing(requested, index):
            with self._acquire_lock():
                index = self._read_index()  # another process may have built them meanwhile
                if missing := _find_missing(requested, index):
                    stacks = (array.reshape(-1, *array.shape[-3:]) for array in compute(missing))
                    first = next(stacks)
                    self._prepare_directory(len(missing), first[0].size * self.dtype.itemsize)
                    index = self._append_arrays(index, [requested[i] for i in missing], chain([first], stacks))
        rows = {key: row for row, key in enumerate(index["key"].tolist())}
        return CachedArrays(self.data_path, self.dtype, index[[rows[key] for key in requested]])

    def _acquire_lock(self) -> Any:
        lock = FileLock(self.directory.with_suffix(".lock"))
        try:
            return lock.acquire(timeout=2)
        except Timeout:
            logger.info(f"Waiting for another process that is building {self.directory}")
            return lock.acquire()

    def _read_index(self) -> np.ndarray:
        """Return the index entries before the first damaged one."""
        index = read_cached_array(self.directory / "index.npy")
        # A scratch-disk cleaner may have deleted or truncated the data and left the index.
        if index is None or index.dtype != _INDEX_DTYPE or not self.data_path.exists():
            return np.empty(0, _INDEX_DTYPE)
        sizes = index["shape"].prod(1)
        is_valid = (sizes > 0) & (index["stop"] == sizes.cumsum()) & (index["stop"] - index["start"] == sizes)
        is_valid &= index["stop"] <= self.data_path.stat().st_size // self.dtype.itemsize
        return index[np.logical_and.accumulate(is_valid)]

    def _write_index(self, index: np.ndarray) -> None:
        with write_atomically(self.directory / "index.npy") as temporary_path:
            np.save(temporary_path, index)

    def _prepare_directory(self, item_count: int, item_bytes: int) -> None:
        """Create the directory, check its free space and log the build."""
        self.directory.mkdir(exist_ok=True)
        needed_mb = item_count * item_bytes / 1e6
        free_mb = shutil.disk_usage(self.directory).free / 1e6
        if needed_mb > free_mb:
            reason = f"The cache of {self.kind} needs about {needed_mb:,.1f} MB, and {free_mb:,.1f} MB are free"
            raise OSError(errno.ENOSPC, f"{reason} (set NOISYDERM_CACHE to move it)", str(self.directory))
        size = f"{item_count:,} items, about {max(0.1, needed_mb):,.1f} MB"
        logger.info(f"Caching {self.kind}: {size} in {self.directory}")
        write_text(self.directory / "recipe.json", json.dumps(self.key_fields, default=str))

    def _append_arrays(self, index: np.ndarray, keys: list[bytes], stacks: Iterable[np.ndarray]) -> np.ndarray:
        self._write_index(index)  # damaged entries would otherwise point into the new data
        count = len(index)
        offset = int(index["stop"][-1]) if count else 0
        index = np.concatenate([index, np.empty(len(keys), _INDEX_DTYPE)])
        index["key"][count:] = keys
        with self.data_path.open("ab") as data, track_progress(self.kind, len(keys), "image") as progress:
            data.truncate(offset * self.dtype.itemsize)  # discard what a killed build wrote after its last commit
            commit_time = -np.inf
            for stack in stacks:
                data.write(stack.astype(self.dtype, copy=False).tobytes())
                entries = index[count : count + len(stack)]
                entries["start"] = offset + stack[0].size * np.arange(len(stack))
                entries["stop"] = entries["start"] + stack[0].size
                entries["shape"] = stack.shape[1:]
                count += len(stack)
                offset += stack.size
                progress.update(len(stack))
                if count == len(index) or time.monotonic() - commit_time > _COMMIT_SECONDS:
                    data.flush()
                    os.fsync(data.fileno())
                    self._write_index(index[:count])
                    commit_time = time.monotonic()
        return index


def _find_missing(keys: list[bytes], index: np.ndarray) -> list[int]:
    """Return one index into ``keys`` for each distinct key that is not cached."""
    cached_keys = set(index["key"].tolist())
    return list({key: key_index for key_index, key in enumerate(keys) if key not in cached_keys}.values())
