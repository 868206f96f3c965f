"""Listing, reading and hashing the files under a data directory, plain or inside zip archives."""

import os
import zipfile
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import cpu_count

from noisyderm.errors import InputError
from noisyderm.io.array_cache import ArrayCache, compute_digest

DICOM_SUFFIXES = (".dcm", ".dicom")
HEIC_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", *DICOM_SUFFIXES, *HEIC_SUFFIXES)
UNSUPPORTED_FORMATS = {".avif": "AVIF", ".gif": "GIF", ".jfif": "JFIF", ".jp2": "JPEG 2000", ".dng": "raw",
                       ".cr2": "raw", ".cr3": "raw", ".nef": "raw", ".arw": "raw", ".svs": "whole-slide",
                       ".nii": "NIfTI", ".pdf": "PDF"}  # fmt: skip


class DataFile(NamedTuple):
    """A file, or a ``member`` of the zip archive at ``path``."""

    path: str
    member: str = ""

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else self.path

    @property
    def name(self) -> str:
        return os.path.basename(self.member or self.path)

    @property
    def is_image(self) -> bool:
        return self.name.lower().endswith(IMAGE_SUFFIXES)

    def read(self) -> bytes:
        if not self.member:
            return Path(self.path).read_bytes()
        try:
            return _open_archive(self.path, _get_file_version(self.path)).read(self.member)
        except (zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{self} is damaged: {error}") from error


def _get_file_version(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=16)  # file_version is in the key, so that a changed archive is reopened
def _open_archive(path: str, file_version: tuple[int, ...]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is not a whole zip archive: {error}") from error


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def list_files(root: Path, inside_archives: bool = False) -> list[DataFile]:
    """List every file under ``root`` in a fixed order, without hidden files and macOS metadata."""
    if not root.is_dir():
        raise InputError(f"The directory {root} does not exist")

    def raise_error(error: OSError) -> None:
        raise error

    files: list[DataFile] = []
    for directory, subdirectories, names in os.walk(root.resolve(), onerror=raise_error, followlinks=True):
        resolved = Path(directory).resolve()
        visible = sorted(name for name in subdirectories if not _is_hidden(name))
        # A symbolic link to an ancestor would make the walk infinite.
        subdirectories[:] = [name for name in visible if not resolved.is_relative_to((resolved / name).resolve())]
        for name in sorted(name for name in names if not _is_hidden(name)):
            path = os.path.join(directory, name)
            if inside_archives and name.lower().endswith(".zip"):
                archive = _open_archive(path, _get_file_version(path))
                members = [member for member in sorted(archive.namelist()) if not member.endswith("/")]
                files += [DataFile(path, member) for member in members if not any(map(_is_hidden, member.split("/")))]
            else:
                files.append(DataFile(path))
    return files


def list_images(root: Path) -> tuple[list[DataFile], list[str]]:
    """List the images under ``root``, with a note on other files, which may be images in an unsupported format."""
    files = list_files(root)
    images = [file for file in files if file.is_image]
    suffixes = Counter(Path(file.name).suffix.lower() or "without extension" for file in files if not file.is_image)
    summary = ", ".join(f"{count:,} {suffix}" for suffix, count in suffixes.most_common())
    notes = [f"Files in a format that is not read: {summary}."] if suffixes else []
    if not images:
        raise InputError(" ".join([f"There are no images ({', '.join(IMAGE_SUFFIXES)}) under {root}.", *notes]))
    return images, notes


def match_patterns(paths: Sequence[str], patterns: Sequence[str]) -> list[bool]:
    """Return whether each relative path matches a glob pattern: whole, or in a file or directory name."""
    patterns = [pattern.casefold().removeprefix("**/").strip("/") for pattern in patterns]
    candidates = ([path, *path.split("/")] for path in map(str.casefold, paths))
    return [any(fnmatchcase(name, pattern) for name in names for pattern in patterns) for names in candidates]


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Apply ``function`` in threads (decoding and hashing release the GIL), with few results in memory at once."""
    thread_count = cpu_count()
    chunk_size = max(1, min(len(items) // thread_count, 32))  # a task costs as much as decoding a small image
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[list[Result]]] = deque()
        for start in range(0, len(items), chunk_size):
            pending.append(pool.submit(list, map(function, items[start : start + chunk_size])))
            if len(pending) > 2 * thread_count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def compute_file_digests(files: Sequence[DataFile]) -> list[str]:
    """Return a digest of each file's bytes. A file is read again only if its size or times have changed."""

    def hash_files(indices: list[int]) -> Iterator[np.ndarray]:
        digests = map_in_threads(lambda index: compute_digest(files[index].read()), indices)
        return (np.frombuffer(text.encode(), np.uint8).reshape(1, 1, -1) for text in digests)

    keys = [compute_digest(repr((file, _get_file_version(file.path))).encode()) for file in files]
    table, rows = ArrayCache("digests", {}, np.uint8).load_or_compute(keys, hash_files).as_table
    return table[rows].view("S32").ravel().astype(str).tolist()
