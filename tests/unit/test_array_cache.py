import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT

from noisyderm.io import array_cache
from noisyderm.io.array_cache import ArrayCache
from noisyderm.io.storage import write_atomically, write_text


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NOISYDERM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def build_cache(computed_indices, fail_at=None):
    def compute(indices):
        for index in indices:
            if index == fail_at:
                raise KeyboardInterrupt
            computed_indices.append(index)
            yield np.full((index + 1, 2, 3), index)

    arrays = ArrayCache("images", {}, np.uint8).load_or_compute([str(key) for key in range(20)], compute)
    assert all(np.array_equal(arrays[row], np.full((row + 1, 2, 3), row)) for row in range(20))


def test_interrupted_build_resumes_from_last_commit(monkeypatch):
    computed_indices = []
    monkeypatch.setattr(array_cache, "time", SimpleNamespace(monotonic=lambda: 2 * len(computed_indices)))
    with pytest.raises(KeyboardInterrupt):
        build_cache(computed_indices, fail_at=9)  # two seconds an array: commits follow the arrays 0, 3 and 6
    build_cache(recomputed := [])
    assert recomputed == list(range(7, 20))


def test_concurrent_builders_compute_each_array_once():
    computed_indices = []
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(build_cache, [computed_indices] * 2))
    assert computed_indices == list(range(20))


def test_truncated_data_is_rebuilt(cache):
    build_cache([])
    with next(cache.glob("*/data.bin")).open("r+b") as data:
        data.truncate(100)
    build_cache(computed_indices := [])
    assert computed_indices == list(range(5, 20))


@pytest.mark.parametrize(
    ("corrupt_bytes", "valid_count"),
    [
        (lambda content: b"", 0),
        (lambda content: content[:20], 0),
        (lambda content: content[:-1], 0),
        (lambda content: bytes(len(content)), 0),
        (lambda content: content.replace(b"}", b"("), 0),
        (lambda content: content[:-120] + bytes(120), 18),  # an entry has 60 bytes
    ],
    ids=["empty", "truncated_header", "truncated_entries", "zeroed", "invalid_header", "zeroed_entries"],
)
def test_damaged_index_is_rebuilt(cache, corrupt_bytes, valid_count):
    build_cache([])
    (path,) = cache.glob("*/index.npy")
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    computed_indices = []
    build_cache(computed_indices)
    build_cache(computed_indices)
    assert computed_indices == list(range(valid_count, 20))


def test_overlapping_atomic_writes_do_not_mix(tmp_path):
    path = tmp_path / "file.txt"
    with write_atomically(path) as outer_path:
        outer_path.write_text("outer")
        with write_atomically(path) as inner_path:
            inner_path.write_text("inner")
    assert path.read_text() == "outer"
    assert os.listdir(tmp_path) == ["file.txt"]


WRITER_SCRIPT = """
import pathlib, sys
from noisyderm.io.storage import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])) as temporary_path:
    temporary_path.write_text("incomplete")
    print(temporary_path.name, flush=True)
    input()
"""


def test_write_deletes_temporary_file_only_after_its_writer_is_killed(tmp_path):
    path = tmp_path / "last[1].ckpt"
    unrelated_path = tmp_path / f".partial-0123abcd-other-{path.name}"
    unrelated_path.touch()
    command = [sys.executable, "-c", WRITER_SCRIPT, path]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        temporary_path = tmp_path / writer.stdout.readline().strip()
        write_text(path, "first")
        assert temporary_path.read_text() == "incomplete"
        writer.kill()
    write_text(path, "second")
    assert set(tmp_path.iterdir()) == {path, unrelated_path}


def test_write_into_missing_directory_raises(tmp_path):
    with pytest.raises(FileNotFoundError):
        write_text(tmp_path / "missing/file.txt", "text")
