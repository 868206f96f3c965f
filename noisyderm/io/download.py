"""A download that resumes and is verified. (pooch and torchvision verify, but restart from the first byte.)"""

import hashlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path

import requests
from filelock import FileLock

from noisyderm.errors import InputError
from noisyderm.io.progress import track_progress

logger = logging.getLogger(__name__)

# Not urllib3's Retry, which does not cover a connection that drops while the body is streamed.
_BACKOFF_SECONDS = (0, 1, 2, 4)  # before each attempt
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


def download_file(urls: Sequence[str], path: Path, sha256: str) -> None:
    """Download from the first of ``urls`` that serves the file. ``path`` exists only once ``sha256`` is verified."""
    path.parent.mkdir(parents=True, exist_ok=True)
    errors = {}
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return
        logger.info("Downloading %s", path.name)
        for url in urls:
            for delay in _BACKOFF_SECONDS:
                time.sleep(delay)
                try:
                    return _download_and_verify(url, path, sha256)
                except (requests.RequestException, InputError) as error:
                    errors[url] = f"{url}: {error}"
                    if not _is_transient(error):
                        break
    raise InputError("\n  ".join([f"Could not download {path.name}:", *errors.values()]))


def _is_transient(error: Exception) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code in _TRANSIENT_STATUSES
    return not isinstance(error, ValueError)  # a wrong checksum or a malformed URL


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _download_and_verify(url: str, path: Path, sha256: str) -> None:
    partial = path.with_name(f".{path.name}.part")
    target = partial
    if not _append_remainder(url, partial, path.name) and _compute_sha256(partial) != sha256:
        # The server cannot resume, and may be serving an error page: keep the partial file for another mirror.
        target = path.with_name(f".{path.name}.restart")
        target.unlink(missing_ok=True)
        _append_remainder(url, target, path.name)
    if (actual := _compute_sha256(target)) != sha256:
        target.unlink()
        raise InputError(f"the checksum is {actual}; expected {sha256}")
    target.replace(path)
    for suffix in ("part", "restart"):
        path.with_name(f".{path.name}.{suffix}").unlink(missing_ok=True)


def _append_remainder(url: str, partial: Path, name: str) -> bool:
    """Append the bytes that ``partial`` lacks. Return False if the server does not serve that range."""
    offset = partial.stat().st_size if partial.exists() else 0
    headers = {"Range": f"bytes={offset}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=30) as response:
        if response.status_code != requests.codes.range_not_satisfiable or not offset:
            response.raise_for_status()
        if offset and response.status_code != requests.codes.partial_content:
            return False
        size = int(response.headers.get("Content-Length", 0))
        with track_progress(name, size, "B") as progress, partial.open("ab") as file:
            progress.unit_scale = True
            for chunk in response.iter_content(2**16):
                progress.update(file.write(chunk))
    return True
