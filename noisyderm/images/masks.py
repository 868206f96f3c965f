"""Detection of segmentation masks that lie among the images."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import compress

import numpy as np
from PIL import Image

from noisyderm.images.formats import open_image
from noisyderm.io.files import DataFile, map_in_threads

_SAMPLE_SIDE = 64
_MAX_COLOURS = 8
_JPEG_TOLERANCE = 32


def _inspect_image(file: DataFile) -> tuple[tuple[int, int], bool] | None:
    """Return the image's size, and whether it has only a few flat colours; ``None`` if it is unreadable."""
    try:
        with open_image(file) as image:
            size = image.size
            is_jpeg = image.format == "JPEG"
            image.draft(None, (4 * _SAMPLE_SIDE, 4 * _SAMPLE_SIDE))
            sample = image.resize((_SAMPLE_SIDE, _SAMPLE_SIDE), Image.Resampling.NEAREST)
    except Exception:  # decoding reports the file
        return None
    pixels = np.asarray(sample).reshape(_SAMPLE_SIDE**2, -1)
    if is_jpeg:  # compression blurs the two levels
        return size, bool((np.minimum(pixels, 255 - pixels) < _JPEG_TOLERANCE).mean() > 0.95)
    return size, len(np.unique(pixels, axis=0)) <= _MAX_COLOURS


def find_masks(files: Sequence[DataFile], notes: list[str]) -> set[DataFile]:
    """Find images of a few flat colours whose name is, or extends, that of a photograph of the same size."""
    stems = [os.path.splitext(file.name)[0].casefold() for file in files]
    files_by_stem = defaultdict(list)
    for file, stem in zip(files, stems, strict=True):
        files_by_stem[stem].append(file)
    inspect = cache(_inspect_image)

    def is_mask(index: int) -> bool:
        stem = stems[index]
        cuts = [match.start() for match in re.finditer(r"[\W_]", stem)]
        related_stems = [stem, *(stem[:cut] for cut in cuts), *(stem[cut + 1 :] for cut in cuts)]
        others = [file for name in related_stems for file in files_by_stem.get(name, ()) if file != files[index]]
        inspected = inspect(files[index]) if others else None
        return bool(inspected and inspected[1] and any(inspect(other) == (inspected[0], False) for other in others))

    masks = set(compress(files, map_in_threads(is_mask, range(len(files)))))
    if masks:
        notes.append(f"Masks, which are left out: {len(masks):,}, such as {min(masks).name}.")
    return masks
