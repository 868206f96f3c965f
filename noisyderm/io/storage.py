"""The cache directory, and atomic file writes."""

import glob
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock


def get_cache_root() -> Path:
    root = Path(os.environ.get("NOISYDERM_CACHE") or platformdirs.user_cache_dir("noisyderm"))
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds patients' images
    return root


@contextmanager
def _lock_temporary_file(temporary_path: Path) -> Iterator[None]:
    """Hold the lock that marks ``temporary_path`` as in use, or raise OSError. A killed process releases it."""
    lock_path = temporary_path.with_name(f".partial-{temporary_path.name.split('-')[1]}.lock")
    lock_path.touch()  # raises if the directory is missing, which FileLock would create
    try:
        with FileLock(lock_path, timeout=0):
            yield
    finally:
        if not temporary_path.exists():
            lock_path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` if the block finishes; then delete those of killed writers."""
    temporary_path = path.with_name(f".partial-{os.urandom(4).hex()}-{path.name}")  # unique among concurrent writers
    with ExitStack() as stack:
        with suppress(OSError):  # the write must also work on a file system without locks
            stack.enter_context(_lock_temporary_file(temporary_path))
        stack.callback(temporary_path.unlink, missing_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        except OSError as error:
            error.filename = error.filename or str(path)
            raise
    for other_path in path.parent.glob(f".partial-{'[0-9a-f]' * 8}-{glob.escape(path.name)}"):
        with suppress(OSError), _lock_temporary_file(other_path):  # a concurrent writer holds its lock
            other_path.unlink()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")
