"""The rule on output files: no command replaces a file that it did not write, or that another process is writing."""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from noisyderm.errors import InputError, raise_if_any
from noisyderm.io.array_cache import compute_digest
from noisyderm.io.records import Record

FIGURE_SIGNATURE = "noisyderm figure"  # in the metadata of each PNG and PDF
INDEX_PAGE = "index.html"
_MAX_JSON_BYTES = 500_000_000


class _FileDigests(Record):
    file_kind = "list of output files"

    files: dict[str, list[str]]  # by file name


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Hold the lock of an output file or an existing directory; raise ``InputError`` if another process holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = path / ".output.lock" if path.is_dir() else path.with_name(f".{path.name}.lock")
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is writing {path}; wait for it, or choose another --out") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # before the release: filelock discards a lock on an unlinked file
                lock_path.unlink()


@contextmanager
def reserve_new_file(path: Path) -> Iterator[None]:
    """Hold the lock of ``path``, which must not exist, while the block writes it."""
    with lock_output(path):
        if path.exists() or path.is_symlink():
            raise InputError(f"{path} exists; remove it or choose another --out")
        yield


def _read_json_keys(path: Path) -> set[str]:
    try:
        content = json.loads(path.read_bytes()) if path.is_file() and path.stat().st_size < _MAX_JSON_BYTES else {}
    except ValueError:
        return set()
    return set(content) if isinstance(content, dict) else set()


def check_replaceable(path: Path, keys: set[str], figures: bool = False) -> None:
    """Check that ``path`` is absent, empty, or a JSON file with the ``keys`` that the command writes.

    With ``figures``, the PNG and PDF files of the same stem must be absent, empty, or contain ``FIGURE_SIGNATURE``.
    """
    foreign = [] if keys <= _read_json_keys(path) else [path]
    for figure in [path.with_suffix(".png"), path.with_suffix(".pdf")] if figures else []:
        if not figure.is_file() or FIGURE_SIGNATURE.encode() not in figure.read_bytes():
            foreign.append(figure)
    _check_paths_absent([file for file in foreign if not (file.is_file() and file.stat().st_size == 0)])


def _check_paths_absent(paths: Collection[Path]) -> None:
    existing = sorted(str(path) for path in paths if path.exists())
    heading = "Output paths hold files that this command did not write, or that were modified since"
    raise_if_any(existing, heading, "Move them, or choose another output path.")


def _hash_files(directory: Path, names: Collection[str]) -> dict[str, list[str]]:
    return {name: [compute_digest((directory / name).read_bytes())] for name in names if (directory / name).is_file()}


@contextmanager
def replace_directory(
    directory: Path, record_name: str, unrecorded: Collection[str] = (), reserved: Collection[str] = (INDEX_PAGE,)
) -> Iterator[Path]:
    """Lock ``directory`` and yield a staging directory, whose files then replace those of the previous call.

    The file ``record_name`` stores their digests; ``unrecorded`` names outputs of releases without that record.
    The ``reserved`` names are checked before the block runs, and all others after it.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with lock_output(directory):
        record_path = directory / record_name
        check_replaceable(record_path, {"files"})
        recorded = _FileDigests.read(record_path).files if _read_json_keys(record_path) else {}
        current = _hash_files(directory, [path.name for path in directory.iterdir() if path.name in recorded])
        old = {name: digests for name, digests in current.items() if digests[0] in recorded[name]}
        old |= _hash_files(directory, unrecorded)
        _check_paths_absent([directory / name for name in reserved if name not in old])
        staging = directory / ".partial-outputs"
        shutil.rmtree(staging, ignore_errors=True)  # left by a killed process
        staging.mkdir()
        try:
            yield staging
            new = _hash_files(staging, sorted(path.name for path in staging.iterdir()))
            _check_paths_absent([directory / name for name in new if name not in old])
            # Record both versions first, so that a command that is killed here can run again.
            _FileDigests(files=new | {name: old[name] + new.get(name, []) for name in old}).write(record_path)
            for name in old:
                (directory / name).unlink()
            for name in sorted(new, key=lambda name: name == INDEX_PAGE):  # last: it marks the output as complete
                (staging / name).replace(directory / name)
            _FileDigests(files=new).write(record_path)
        finally:
            shutil.rmtree(staging)
