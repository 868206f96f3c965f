"""Decoding of the image formats that users have."""

import cv2
import numpy as np
import pytest
from PIL import Image

from datamodules import DataFile, ImageTableDataModule, InputError
from noisyderm.images.decoding import decode_image

GREY = np.tile(np.arange(0, 240, 8, dtype=np.uint8), (20, 1))


def create_rotated_image():
    image = Image.fromarray(np.rot90(GREY))
    image.getexif()[0x0112] = 6
    return image


@pytest.mark.parametrize(
    ("name", "create_image"),
    [
        ("grey.png", lambda: Image.fromarray(GREY)),
        ("deep.png", lambda: Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("deep.tiff", lambda: Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("12 bits.png", lambda: Image.fromarray(GREY.astype(np.uint16) * 16)),
        ("10 bits.tiff", lambda: Image.fromarray(GREY.astype(np.uint16) * 4)),
        ("alpha.png", lambda: Image.fromarray(GREY).convert("RGBA")),
        ("palette.png", lambda: Image.fromarray(GREY).convert("P")),
        ("cmyk.tif", lambda: Image.fromarray(GREY).convert("CMYK")),
        ("rotated.jpg", create_rotated_image),
        ("rotated.tif", create_rotated_image),
    ],
)
def test_image_formats_decode_to_same_pixels(tmp_path, name, create_image):
    image = create_image()
    image.save(tmp_path / name, exif=image.getexif(), **({"quality": 98} if name.endswith("jpg") else {}))
    np.testing.assert_allclose(decode_image(DataFile(str(tmp_path / name)), (32, 32)), np.dstack([GREY] * 3), atol=2)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("factor", [16, 257])
def test_high_bit_depth_colour_keeps_range_and_channels(tmp_path, suffix, factor):
    rgb = np.dstack([GREY, GREY // 2, GREY // 4])
    cv2.imwrite(str(tmp_path / f"deep.{suffix}"), rgb[:, :, ::-1].astype(np.uint16) * factor)
    np.testing.assert_array_equal(decode_image(DataFile(str(tmp_path / f"deep.{suffix}")), (32, 32)), rgb)


def test_size_limits_are_checked_before_reading(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match="80 megapixels"):
        decode_image(DataFile(str(tmp_path / "huge.png")), (32, 32))
    with (tmp_path / "huge.csv").open("w") as file:
        file.truncate(10**10)
    with pytest.raises(InputError, match="may hold 2,000 MB"):
        ImageTableDataModule(str(tmp_path), "huge.csv").read_rows()
