"""``cache``: list or clear the caches. All of them are rebuilt on demand."""

import shutil
from collections.abc import Sequence

from filelock import FileLock, Timeout

from noisyderm.errors import InputError
from noisyderm.io.storage import get_cache_root
from studies.arguments import CommandParser

# NOISYDERM_CACHE may name a directory that also holds other programs' files.
_KEYED_KINDS = ("images", "features", "estimates", "keypoints", "digests", "depths")
_PATTERNS = (*(f"{kind}-{'[0-9a-f]' * 16}" for kind in _KEYED_KINDS), "demo-*-lesions", "torch-compiled")


def main(arguments: Sequence[str]) -> None:
    parser = CommandParser("cache", __doc__)
    parser.add_argument("--clear", nargs="*", metavar="NAME", help="remove all caches, or those with these prefixes")
    prefixes = parser.parse_args(arguments).clear
    directories = [path for pattern in _PATTERNS for path in sorted(get_cache_root().glob(pattern)) if path.is_dir()]
    if prefixes:
        directories = [directory for directory in directories if directory.name.startswith(tuple(prefixes))]
        if not directories:
            raise InputError(f"--clear: no cache name starts with {' or '.join(prefixes)}")
    total_size = 0
    for directory in directories:
        size = sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
        key_file = directory / "recipe.json"
        key_fields = key_file.read_text(errors="replace")[:100] if key_file.exists() else ""
        print(f"{size / 1e6:>10,.1f} MB  {directory.name:<27}{key_fields}")
        total_size += size
        if prefixes is not None:
            try:
                with FileLock(directory.with_suffix(".lock"), timeout=1):
                    shutil.rmtree(directory)
            except Timeout:
                raise InputError(f"{directory} is locked by a run that is building it; clear it afterwards") from None
    print(f"{total_size / 1e6:>10,.1f} MB  {'in' if prefixes is None else 'removed from'} {get_cache_root()}")
