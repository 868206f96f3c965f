"""From an image file to upright 8-bit sRGB: bit depth, transparency, colour profile and orientation."""

import io
from functools import lru_cache

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageCms

from noisyderm.errors import InputError
from noisyderm.images.dicom import decode_dicom, is_dicom
from noisyderm.io.files import HEIC_SUFFIXES, DataFile

MAX_PIXELS = 80_000_000
# By EXIF orientation. ImageOps.exif_transpose also rewrites the other tags, and fails on malformed ones.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(file: DataFile) -> Image.Image:
    """Read the file's header; Pillow decodes the pixels on demand."""
    if is_dicom(file):
        return decode_dicom(file)
    if file.name.lower().endswith(HEIC_SUFFIXES):
        try:
            import pillow_heif
        except ImportError:
            raise InputError("HEIC files need pillow-heif: pip install '.[heic]'") from None
        pillow_heif.register_heif_opener()
    return Image.open(io.BytesIO(file.read()))


def read_16_bit_values(image: Image.Image) -> np.ndarray | None:
    """Return the grey, RGB or RGBA values of a 16-bit image, and ``None`` for an 8-bit one."""
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"{image.width}×{image.height} is over the limit of {MAX_PIXELS // 10**6} megapixels")
    if image.mode.startswith("I;16"):
        return np.asarray(image)
    if image.mode not in ("RGB", "RGBA") or not any(";16" in str(tile.args) for tile in getattr(image, "tile", ())):
        return None
    image.fp.seek(0)  # type: ignore[attr-defined]  # Pillow would keep only the upper byte, and OpenCV keeps both
    values = cv2.imdecode(np.frombuffer(image.fp.read(), np.uint8), cv2.IMREAD_UNCHANGED)  # type: ignore[attr-defined]
    if values is None:
        raise InputError("the image data is damaged")
    return cv2.cvtColor(values, cv2.COLOR_BGRA2RGBA if values.shape[2] == 4 else cv2.COLOR_BGR2RGB)


def find_bit_depth(max_value: float) -> int:
    """Return the smallest usual depth that holds ``max_value``: cameras store 10 to 14 bits in 16, rarely declared."""
    return next(bits for bits in (8, 10, 12, 14, 16) if max_value < 1 << bits)


def _convert_to_8_bits(values: np.ndarray, bit_depth: int | None, transparent_value: object) -> Image.Image:
    values = np.atleast_3d(values)
    colours = values[:, :, :3]
    colours = (colours >> ((bit_depth or find_bit_depth(colours.max())) - 8)).clip(max=255)
    alpha = values[:, :, 3] >> 8 if values.shape[2] == 4 else 255 * (values != transparent_value).any(2)
    return Image.fromarray(np.dstack([np.broadcast_to(colours, (*alpha.shape, 3)), alpha]).astype(np.uint8))


@lru_cache(maxsize=32)
def _build_srgb_transform(profile_bytes: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return ``None`` for sRGB itself, and for a profile of another colour space than ``mode``, such as grey."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
        is_srgb = (profile.profile.profile_description or "").startswith("sRGB")
        if is_srgb or profile.profile.xcolor_space.strip() != mode:
            return None
        return ImageCms.buildTransform(
            profile, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError) as error:
        raise InputError(f"its ICC profile is damaged: {error}") from error


def convert_to_srgb(image: Image.Image, bit_depth: int | None) -> Image.Image:
    """Convert to upright 8-bit sRGB on black. Without ``bit_depth``, a 16-bit image's own maximum decides it."""
    if image.mode in ("I", "F"):
        raise InputError(f"32-bit pixels (mode {image.mode}) have no fixed range; use 8 or 16 bits per channel")
    values = read_16_bit_values(image)
    image.load()  # this rotates a TIFF and removes its tag, as OpenCV has done
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    profile = image.info.get("icc_profile")
    if values is not None:
        image = _convert_to_8_bits(values, bit_depth, image.info.get("transparency", -1))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    image = image if image.mode in ("RGB", "CMYK") else image.convert("RGB")
    if profile and (transform := _build_srgb_transform(profile, image.mode)):
        image = transform.apply(image)
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image
