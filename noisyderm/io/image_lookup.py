"""Matching the image names in a table to files, and naming files in the tables that we write."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from noisyderm.io.files import IMAGE_SUFFIXES, UNSUPPORTED_FORMATS, DataFile, compute_file_digests

# Label Studio's prefixes, and a URL's query string.
_URL_AFFIXES = re.compile(r"^.*/upload/\d+/[0-9a-f]{8}-|^.*/local-files/\?d=|\?.*$")


def get_relative_paths(files: Sequence[DataFile], root: Path) -> list[str]:
    prefix_length = len(os.path.join(root.resolve(), ""))
    return [str(file)[prefix_length:].replace(os.sep, "/") for file in files]


def get_image_names(files: Sequence[DataFile], root: Path) -> list[str]:
    """Return the file stems, as ISIC names images; or the paths under ``root`` if the stems are not unique."""
    stems = [os.path.splitext(file.name)[0] for file in files]
    return stems if len({stem.casefold() for stem in stems}) == len(stems) else get_relative_paths(files, root)


def _split_path(path: str) -> tuple[str, ...]:
    """Return the normalized components of ``path``."""
    folded = unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
    return tuple([part for part in folded.split("/") if part not in ("", ".")])


class _FilesByPath:
    """A multimap from path components to files. A tuple and a list for each key would triple its memory."""

    def __init__(self) -> None:
        self.first: dict[str, DataFile] = {}
        self.repeated: dict[str, list[DataFile]] = {}

    def add_file(self, parts: tuple[str, ...], file: DataFile) -> None:
        if (first := self.first.setdefault(key := "/".join(parts), file)) is not file:
            self.repeated.setdefault(key, [first]).append(file)

    def __contains__(self, parts: tuple[str, ...]) -> bool:
        return "/".join(parts) in self.first

    def __getitem__(self, parts: tuple[str, ...]) -> list[DataFile]:
        return self.repeated.get(key := "/".join(parts)) or [self.first[key]]


class ImageIndex:
    """Finds the files that a table's names can mean.

    A name may omit the extension and leading directories, or have another machine's directories
    before the path under ``root``. Conflicting directories never match.
    """

    def __init__(self, files: Sequence[DataFile], root: Path) -> None:
        self.root = root
        self.root_name = _split_path(str(root.resolve()))[-1:]
        self.by_suffix = _FilesByPath()
        self.by_whole_path = _FilesByPath()
        self.unsupported: dict[tuple[str, ...], DataFile] = {}
        self.directories: dict[str, str] = {}  # from the normalized name to its spelling
        self.files = files
        for file, path in zip(files, get_relative_paths(files, root), strict=True):
            *directories, name = _split_path(path)
            stem, suffix = os.path.splitext(name)
            if file.is_image:
                self.directories.update(zip(directories, path.split("/"), strict=False))
                self._add((*directories, name), file)
                self._add((*directories, stem), file)
            else:
                self.unsupported[(name,)] = file
                if suffix in UNSUPPORTED_FORMATS:
                    self.unsupported[(stem,)] = file

    def _add(self, parts: tuple[str, ...], file: DataFile) -> None:
        self.by_whole_path.add_file(parts, file)
        for start in range(len(parts)):
            self.by_suffix.add_file(parts[start:], file)

    def _match_parts(self, parts: tuple[str, ...]) -> tuple[list[DataFile], int]:
        """Return the matching files, and the number of leading directories that were dropped."""
        if len(parts) > 1 and parts in self.by_whole_path:
            return self.by_whole_path[parts], 0
        if parts in self.by_suffix:
            return self.by_suffix[parts], 0
        for start in range(1, len(parts)):
            if parts[start:] in self.by_whole_path:
                is_conflicting = parts[start - 1] in self.directories and (parts[start - 1],) != self.root_name
                return ([], 0) if is_conflicting else (self.by_whole_path[parts[start:]], start)
        return [], 0

    def _parse_name(self, name: str) -> tuple[str, ...]:
        parts = _split_path(name)
        return parts if self._match_parts(parts)[0] else _split_path(unquote(_URL_AFFIXES.sub("", name)))

    def matches_image(self, name: str) -> bool:
        """Return whether ``name`` matches a file, even one of an unsupported format."""
        parts = self._parse_name(name)
        return bool(self._match_parts(parts)[0]) or parts[-1:] in self.unsupported

    def has_path(self, name: str) -> bool:
        """Return whether ``name`` matches an image with all of its directories."""
        return _split_path(name) in self.by_suffix

    def describe_missing_image(self, name: str) -> str:
        if (file := self.unsupported.get(self._parse_name(name)[-1:])) is None:
            return f"no image {name!r} under {self.root}"
        format_name = UNSUPPORTED_FORMATS.get(os.path.splitext(file.name)[1].lower(), "its format")
        return f"{file.name} exists, but {format_name} is not supported; use one of {', '.join(IMAGE_SUFFIXES)}"

    def find_files(self, names: Sequence[str]) -> list[list[DataFile]]:
        """Return the files that each name can mean; copies of one file count once."""
        matches: list[list[DataFile]] = []
        prefixes = set()
        dropped_paths = {}  # by the name's index
        for parts in map(self._parse_name, names):
            match, dropped = self._match_parts(parts)
            if match and len(parts) - dropped > 1:
                prefixes.add(parts[:dropped])
            if dropped:
                dropped_paths[len(matches)] = parts[:dropped]
            matches.append(match)
        # If other names continue from the same prefix into known directories, an unknown directory is a missing one.
        for index, path in dropped_paths.items():
            if path[:-1] in prefixes and path[-1:] != self.root_name:
                matches[index] = []
        return self._merge_copies(matches)

    def _merge_copies(self, matches: list[list[DataFile]]) -> list[list[DataFile]]:
        ambiguous = list({file for match in matches if len(match) > 1 for file in match})
        digests = dict(zip(ambiguous, compute_file_digests(ambiguous), strict=True)) if ambiguous else {}
        return [match[:1] if len({digests.get(file) for file in match}) == 1 else match for match in matches]


class DirectoryIndex(ImageIndex):
    """Finds the directories that a table's names can mean. ``contents`` holds each one's images, at any depth."""

    def __init__(self, images: ImageIndex) -> None:
        super().__init__([], images.root)
        self.directories = images.directories
        self.contents: dict[DataFile, list[DataFile]] = defaultdict(list)
        root = str(self.root.resolve())
        for file, path in zip(images.files, get_relative_paths(images.files, self.root), strict=True):
            while file.is_image and (path := path.rpartition("/")[0]):
                if (directory := DataFile(os.path.join(root, path))) not in self.contents:
                    self._add(_split_path(path), directory)
                self.contents[directory].append(file)

    def describe_missing_image(self, name: str) -> str:
        return f"no directory {name!r} with images under {self.root}"

    def _merge_copies(self, matches: list[list[DataFile]]) -> list[list[DataFile]]:
        return matches
