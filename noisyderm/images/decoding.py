"""Image decoding, the cache of decoded images, and resizing."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Literal

import cv2
import numpy as np
import pandas as pd
from PIL import Image

from noisyderm.errors import InputError, format_list
from noisyderm.images.formats import MAX_PIXELS, convert_to_srgb, find_bit_depth, open_image, read_16_bit_values
from noisyderm.io.array_cache import ArrayCache, CachedArrays
from noisyderm.io.files import DataFile, map_in_threads

Size = tuple[int, int]  # height, width
ResizeMode = Literal["pad", "stretch", "crop"]

MAX_SIDE = 4096  # of the network's input
PIXELS_VERSION = 3  # of the decoding; every cache derived from the pixels includes it in its key
_16_BIT_SUFFIXES = (".png", ".tif", ".tiff")
_CROP_MARGIN = 8 / 7  # the usual 256 for 224


class UnreadableImagesError(InputError):
    def __init__(self, reasons: dict[DataFile, str]) -> None:
        super().__init__(format_list(list(reasons.values()), "Unreadable images"))
        self.reasons = reasons


@contextmanager
def disable_opencv_threads() -> Iterator[None]:
    """Run OpenCV single-threaded in this block: images run in parallel instead, and its pool is not fork-safe."""
    with ExitStack() as stack:
        if (thread_count := cv2.getNumThreads()) > 1:  # 1 in a nested or concurrent block
            stack.callback(cv2.setNumThreads, thread_count)
            cv2.setNumThreads(0)  # 1 would join the pool's threads, which a forked process does not have
        yield


@disable_opencv_threads()
def _resize_image(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    interpolation = cv2.INTER_AREA if height < pixels.shape[0] else cv2.INTER_CUBIC
    return cv2.resize(pixels, (width, height), interpolation=interpolation)


def _compute_cover_scale(shape: Sequence[int], size: Size) -> float:
    return max(size[0] / shape[0], size[1] / shape[1])


def convert_to_pixels(image: Image.Image, size: Size, bit_depth: int | None = None) -> np.ndarray:
    """Convert to upright 8-bit sRGB, downscaled to slightly more than ``size``; never upscaled."""
    pixels = np.asarray(convert_to_srgb(image, bit_depth))
    scale = _CROP_MARGIN * _compute_cover_scale(pixels.shape, size)
    return pixels if scale >= 1 else _resize_image(pixels, *(round(side * scale) for side in pixels.shape[:2]))


def decode_image(file: DataFile, size: Size, bit_depth: int | None = None) -> np.ndarray:
    try:
        with open_image(file) as image:
            side = round(max(size) * _CROP_MARGIN)
            if image.width * image.height <= MAX_PIXELS:
                image.draft(None, (side, side))  # a large JPEG decodes faster at a fraction of its size
            return convert_to_pixels(image, size, bit_depth)
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{file}: not an image") from error
    except Exception as error:  # the decoders raise any type on a malformed file
        raise InputError(f"{file}: {error}") from error


def measure_bit_depth(rows: pd.DataFrame) -> int | None:
    """Return the depth that holds all 16-bit images of ``rows``, hot pixels aside; ``None`` if there is none."""
    rows = rows[[file.name.lower().endswith(_16_BIT_SUFFIXES) for file in rows["file"].tolist()]]
    files = rows["file"].tolist()

    def measure_image(index: int) -> np.ndarray:
        depth = 0
        with suppress(Exception), open_image(files[index]) as image:  # decoding reports an unreadable image
            if (values := read_16_bit_values(image)) is not None:
                depth = find_bit_depth(np.quantile(np.atleast_3d(values)[:, :, :3], 0.999, method="lower"))
        return np.full((1, 1, 1), depth)

    if not files:
        return None
    cache = ArrayCache("depths", {}, np.uint8)
    table, indices = cache.load_or_compute(rows["digest"].tolist(), partial(map_in_threads, measure_image)).as_table
    return int(table[indices].max()) or None


def has_aspect_ratio(shape: Sequence[int], size: Size) -> bool:
    """Return whether ``shape`` has the aspect ratio of ``size``, up to the rounding of a downscaled image."""
    scale = _compute_cover_scale(shape, size)
    return all(abs(side - target / scale) <= 1 for side, target in zip(shape[:2], size, strict=True))


def match_aspect_ratio(pixels: np.ndarray, size: Size, resize_mode: ResizeMode) -> np.ndarray:
    """Pad with black, or stretch, to the aspect ratio of ``size``, so that a crop to it can keep the whole image."""
    if resize_mode == "crop" or has_aspect_ratio(pixels.shape, size):
        return pixels
    extent = max(pixels.shape[0] / size[0], pixels.shape[1] / size[1])
    height, width = (max(1, round(side * min(extent, _CROP_MARGIN))) for side in size)
    if resize_mode == "stretch":
        return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    if extent > _CROP_MARGIN:
        pixels = _resize_image(pixels, *(max(1, round(side * _CROP_MARGIN / extent)) for side in pixels.shape[:2]))
    margins = [(gap // 2, gap - gap // 2) for gap in np.maximum(np.subtract((height, width), pixels.shape[:2]), 0)]
    return np.pad(pixels, [*margins, (0, 0)])


def crop_centre(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Crop the largest central region with the aspect ratio of ``size``, and resize it to ``size``."""
    if pixels.shape[:2] == size:
        return pixels
    scale = _compute_cover_scale(pixels.shape, size)
    height, width = (max(1, round(side / scale)) for side in size)
    top = (pixels.shape[0] - height) // 2
    left = (pixels.shape[1] - width) // 2
    return _resize_image(pixels[top : top + height, left : left + width], *size)


def decode_images(files: Sequence[DataFile], size: Size, bit_depth: int | None = None) -> Iterator[np.ndarray]:
    """Decode in order. Yield nothing after an unreadable image, and finally raise an error that lists all."""

    def try_decode(file: DataFile) -> np.ndarray | InputError:
        try:
            return decode_image(file, size, bit_depth)
        except InputError as error:
            return error

    reasons: dict[DataFile, str] = {}
    with disable_opencv_threads():
        for file, result in zip(files, map_in_threads(try_decode, files), strict=True):
            if isinstance(result, InputError):
                reasons[file] = str(result)
            elif not reasons:
                yield result
    if reasons:
        raise UnreadableImagesError(reasons)


def load_cached_images(
    files: Sequence[DataFile], digests: Sequence[str], size: Size, bit_depth: int | None = None
) -> CachedArrays:
    """Return the decoded images, decoding only those that are not cached."""
    cache = ArrayCache("images", {"size": size, "version": PIXELS_VERSION, "bit_depth": bit_depth}, np.uint8)
    return cache.load_or_compute(digests, lambda indices: decode_images([files[i] for i in indices], size, bit_depth))


def load_row_images(rows: pd.DataFrame, size: Size, bit_depth: int | None = None) -> CachedArrays:
    return load_cached_images(rows["file"].tolist(), rows["digest"].tolist(), size, bit_depth)
