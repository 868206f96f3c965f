"""Resuming, retrying and verifying a download."""

import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
from mock_mirror import serve_files

from noisyderm.errors import InputError
from noisyderm.io import download

CONTENT = np.random.default_rng(0).bytes(2**19)
SHA256 = hashlib.sha256(CONTENT).hexdigest()
CHUNK_BYTES = 2**16


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    recorded = []
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=recorded.append))
    return recorded


@pytest.fixture
def mirror():
    with serve_files({"file": CONTENT, "page": b"<html>Under maintenance</html>"}) as server:
        yield server


def download_from(mirror, directory, *names):
    download.download_file([mirror.url + name for name in names], directory / "file", SHA256)


def read_nonempty_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir() if file.stat().st_size}


@pytest.mark.parametrize(("supports_ranges", "last_offsets"), [(True, [4 * CHUNK_BYTES]), (False, [0, 0])])
def test_interrupted_download_resumes(mirror, tmp_path, supports_ranges, last_offsets):
    mirror.max_body_bytes = CHUNK_BYTES
    with pytest.raises(InputError, match="Could not download file"):
        download_from(mirror, tmp_path, "file")
    assert not (tmp_path / "file").exists()
    mirror.max_body_bytes = None
    mirror.supports_ranges = supports_ranges
    download_from(mirror, tmp_path, "missing", "file")
    assert read_nonempty_files(tmp_path) == {"file": CONTENT}
    assert mirror.offsets == [0, CHUNK_BYTES, 2 * CHUNK_BYTES, 3 * CHUNK_BYTES, *last_offsets]


def test_wrong_checksum_leaves_no_file(mirror, tmp_path):
    mirror.files["file"] = CONTENT[::-1]
    with pytest.raises(InputError, match="checksum"):
        download_from(mirror, tmp_path, "file")
    assert read_nonempty_files(tmp_path) == {}


def test_unavailable_mirror_is_retried_with_exponential_backoff(mirror, tmp_path, delays):
    mirror.error_statuses = [503] * 3
    download_from(mirror, tmp_path, "file")
    assert delays == [0, 1, 2, 4]
    assert read_nonempty_files(tmp_path) == {"file": CONTENT}


def test_missing_file_is_not_retried(mirror, tmp_path, delays):
    with pytest.raises(InputError, match="404"):
        download_from(mirror, tmp_path, "missing")
    assert delays == [0]


@pytest.mark.parametrize("supports_ranges", [False, True])
def test_html_response_keeps_partial_file(mirror, tmp_path, supports_ranges):
    (tmp_path / ".file.part").write_bytes(CONTENT[:CHUNK_BYTES])
    mirror.supports_ranges = supports_ranges
    with pytest.raises(InputError, match="checksum"):
        download_from(mirror, tmp_path, "page")
    assert read_nonempty_files(tmp_path) == {".file.part": CONTENT[:CHUNK_BYTES]}
    mirror.supports_ranges = True
    download_from(mirror, tmp_path, "file")
    assert mirror.offsets[-1] == CHUNK_BYTES


@pytest.mark.parametrize(("partial", "request_count"), [(CONTENT, 1), (CONTENT[::-1], 2)], ids=["valid", "corrupt"])
def test_complete_partial_file_is_downloaded_again_only_if_corrupt(mirror, tmp_path, partial, request_count):
    (tmp_path / ".file.part").write_bytes(partial)
    download_from(mirror, tmp_path, "file")
    assert read_nonempty_files(tmp_path) == {"file": CONTENT}
    assert len(mirror.offsets) == request_count
