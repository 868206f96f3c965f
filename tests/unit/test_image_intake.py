"""Aspect ratios, bit depths, colour profiles, DICOM, HEIC and masks."""

import io
import struct

import cv2
import numpy as np
import pillow_heif
import pydicom
import pytest
from PIL import Image, ImageCms

from datamodules import DataFile, ImageFolderDataModule, ImageTableDataModule, InputError
from noisyderm.images.augmentation import Pipeline
from noisyderm.images.decoding import decode_image

RNG = np.random.default_rng(0)


def decode_path(path, bit_depth=None):
    return decode_image(DataFile(str(path)), (64, 64), bit_depth)


def write_classes(root, write_image, count=10, suffix="png"):
    for class_index, name in enumerate(["dark", "light"]):
        (root / name).mkdir()
        for index in range(count):
            write_image(root / name / f"{name} ({index}).{suffix}", class_index)


def write_photograph(path, class_index=0):
    Image.fromarray(RNG.integers(0, 256, (20, 24, 3), np.uint8)).save(path)


@pytest.mark.parametrize(("mode", "visible_rows"), [("pad", 4), ("stretch", 4), ("crop", 0)])
def test_resize_mode_decides_whether_edges_are_kept(mode, visible_rows):
    pixels = np.full((160, 40, 3), 100, np.uint8)
    pixels[:20] = 255
    output = Pipeline((32, 32), []).with_decoding(mode, None)(pixels)
    assert output.shape == (32, 32, 3) and (output[:, 16, 0] > 178).sum() == visible_rows
    assert (output[:, 0] == 0).all() == (mode == "pad")


def test_16_bit_images_share_one_scale_despite_a_hot_pixel(tmp_path):
    def write_image(path, class_index):
        values = RNG.integers(0, 8, (40, 40), np.uint16) + (800, 3200)[class_index]
        values[0, 0] = 65535
        Image.fromarray(values).save(path)

    write_classes(tmp_path, write_image)
    data = ImageFolderDataModule(str(tmp_path), image_size=40, join_copies=False)
    (batch,) = data.test_dataloader()
    assert batch["inputs"][:, 0, 5, 5].tolist() == [(50, 200)[label] for label in batch["target"]]


@pytest.mark.parametrize("channels", ["grey with tRNS", "RGBA"])
def test_transparency_is_black_at_16_bits(tmp_path, channels):
    values = np.full((8, 8), 0x8000, np.uint16)
    values[:4] = 0xFFFF
    if channels == "RGBA":
        cv2.imwrite(
            str(tmp_path / "a.png"), np.dstack([values] * 3 + [np.where(values > 0x8000, 0, 0xFFFF)]).astype("u2")
        )
    else:
        Image.fromarray(values).save(tmp_path / "a.png", transparency=0xFFFF)
    assert decode_path(tmp_path / "a.png", 16)[:, 0, 0].tolist() == [0] * 4 + [128] * 4


def test_icc_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # Exchange the red and blue primaries.
    swapped = profile.replace(b"rXYZ", b"xXYZ").replace(b"bXYZ", b"rXYZ").replace(b"xXYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    image = Image.new("RGB", (8, 8), (200, 100, 30))
    for icc_profile, expected in [(profile, (200, 100, 30)), (swapped, (30, 100, 200))]:
        image.save(tmp_path / "a.png", icc_profile=icc_profile)
        np.testing.assert_allclose(decode_path(tmp_path / "a.png")[0, 0], expected, atol=1)
    image.save(tmp_path / "a.png", icc_profile=b"damaged")
    with pytest.raises(InputError, match=r"a\.png: its ICC profile is damaged"):
        decode_path(tmp_path / "a.png")


def test_malformed_exif_is_read_and_rotated(tmp_path):
    entries = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72\0")  # ASCII XResolution
    Image.new("RGB", (30, 10)).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4))
    assert decode_path(tmp_path / "a.jpg").shape == (30, 10, 3)


def write_dicom(path, values, photometric="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(np.asarray(values, np.uint16), photometric, 12)
    dataset.update(tags)
    dataset.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize(("photometric", "expected"), [("MONOCHROME2", [0, 128, 255]), ("MONOCHROME1", [255, 127, 0])])
def test_dicom_luts_are_applied(tmp_path, photometric, expected):
    tags = {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": 40, "WindowWidth": 400}
    write_dicom(tmp_path / "a.dcm", [[500, 1040, 2000]], photometric, **tags)
    np.testing.assert_allclose(decode_path(tmp_path / "a.dcm")[0, :, 0], expected, atol=1)


def test_dicom_patient_id_is_a_group(tmp_path):
    patients = iter(np.arange(20) % 10)

    def write_image(path, class_index):
        write_dicom(path, RNG.integers(0, 4096, (8, 8)), PatientID=f"P{next(patients) // 2}")

    write_classes(tmp_path, write_image, suffix="dcm")
    assert ImageFolderDataModule(str(tmp_path), join_copies=False).rows["group"].nunique() == 5


def test_heic_is_read(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), (200, 100, 30))).save(content := io.BytesIO(), quality=95)
    (tmp_path / "a.HEIC").write_bytes(content.getvalue())
    np.testing.assert_allclose(decode_path(tmp_path / "a.HEIC")[20, 20], (200, 100, 30), atol=4)


@pytest.mark.parametrize("pattern", ["dark/{}_mask_1.png", "dark/gt-{}.jpg", "Maske/{}.png"])
def test_masks_are_excluded_and_counted(tmp_path, pattern):
    write_classes(tmp_path, write_photograph)
    for index in range(4):
        mask = np.zeros((20, 24), np.uint8)
        mask[: 4 * index] = 255
        path = tmp_path / pattern.format(f"dark ({index})")
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(mask).save(path)
    data = ImageFolderDataModule(str(tmp_path), join_copies=False)
    assert (len(data.rows), data.classes) == (20, ["dark", "light"])
    assert "Masks, which are left out: 4" in "".join(data.notes)


def test_binary_images_are_not_masks(tmp_path):
    def write_image(path, class_index):
        Image.fromarray(RNG.random((20, 20)) > 0.5).save(path.with_name(path.name.split(" ")[1]))

    write_classes(tmp_path, write_image)
    assert len(ImageFolderDataModule(str(tmp_path), join_copies=False).rows) == 20


def test_exclude_removes_matching_files_and_directories(tmp_path):
    write_classes(tmp_path, write_photograph)
    (tmp_path / "thumbnails").mkdir()
    write_photograph(tmp_path / "thumbnails/a.png")
    data = ImageFolderDataModule(str(tmp_path), join_copies=False, exclude=["Thumbnails", "*(0).png"])
    assert (len(data.rows), data.classes) == (18, ["dark", "light"])
    assert "data.exclude: 3" in "".join(data.notes)


def test_masks_in_a_labelled_directory_are_excluded(tmp_path):
    write_classes(tmp_path, write_photograph)
    Image.new("L", (24, 20)).save(tmp_path / "dark/dark (1)_segmentation.png")
    (tmp_path / "labels.csv").write_text("path,label\ndark,a\nlight,b\n")
    assert len(ImageTableDataModule(str(tmp_path), "labels.csv", join_copies=False).rows) == 20


def test_test_directory_beside_classes_is_not_a_class(tmp_path):
    write_classes(tmp_path, write_photograph)
    (tmp_path / "light").rename(tmp_path / "test")
    with pytest.raises(InputError, match="may be a test set or a class"):
        _ = ImageFolderDataModule(str(tmp_path), join_copies=False).rows
    assert ImageFolderDataModule(str(tmp_path), keep_labels=["test"], join_copies=False).classes == ["dark", "test"]
