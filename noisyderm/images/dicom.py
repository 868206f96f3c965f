"""DICOM files, through the optional dependency pydicom."""

import io
from typing import Any

import numpy as np
from PIL import Image

from noisyderm.errors import InputError
from noisyderm.io.files import DICOM_SUFFIXES, DataFile


def is_dicom(file: DataFile) -> bool:
    return file.name.lower().endswith(DICOM_SUFFIXES)


def _read_dataset(file: DataFile, **options: Any) -> Any:
    try:
        import pydicom
    except ImportError:
        raise InputError("DICOM files need pydicom: pip install '.[dicom]'") from None
    return pydicom.dcmread(io.BytesIO(file.read()) if file.member else file.path, force=True, **options)


def read_patient_id(file: DataFile) -> str:
    """Return a DICOM file's PatientID, or "" for any other file."""
    if not is_dicom(file):
        return ""
    try:
        return str(_read_dataset(file, stop_before_pixels=True).get("PatientID") or "").strip()
    except (EOFError, OSError, NotImplementedError):  # decoding reports the file
        return ""


def decode_dicom(file: DataFile) -> Image.Image:
    """Render one frame as a viewer would: with the modality and VOI LUTs, and with MONOCHROME1 inverted.

    The 8-bit range is that of the window or, without one, of the stored bits: never that of the image's own values.
    """
    dataset = _read_dataset(file)
    from pydicom import pixels

    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise InputError(f"it has {dataset.NumberOfFrames} frames; expected one")
    values = dataset.pixel_array  # pydicom converts YBR to RGB
    photometric = dataset.PhotometricInterpretation
    limits = np.array([0, 2**dataset.BitsStored - 1]) - dataset.PixelRepresentation * 2 ** (dataset.BitsStored - 1)
    if photometric == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, dataset)
        limits = np.array([0, np.iinfo(values.dtype).max])
    elif photometric.startswith("MONOCHROME"):
        values, limits = (
            pixels.apply_voi_lut(pixels.apply_modality_lut(array, dataset), dataset) for array in (values, limits)
        )
    scaled = np.interp(values, np.sort(limits), [255, 0] if photometric == "MONOCHROME1" else [0, 255])
    return Image.fromarray(scaled.round().astype(np.uint8))
