"""albumentations pipelines from decoded pixels to a network's input."""

import copy
import os
import random
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeAlias
from unittest.mock import patch

import cv2
import numpy as np

from noisyderm.errors import InputError
from noisyderm.images.decoding import (
    PIXELS_VERSION,
    ResizeMode,
    Size,
    crop_centre,
    disable_opencv_threads,
    match_aspect_ratio,
)
from noisyderm.io.user_code import hash_user_code

with patch.dict(os.environ, NO_ALBUMENTATIONS_UPDATE="1"):  # else the import checks for updates over the network
    import albumentations

Transform: TypeAlias = albumentations.BasicTransform | albumentations.BaseCompose  # noqa: UP040
CropScale = tuple[float, float]


def create_default_transforms() -> list[Transform]:
    rotation = albumentations.Rotate(limit=(-30, 30), border_mode=cv2.BORDER_REFLECT_101, p=1.0)
    return [rotation, albumentations.HorizontalFlip(), albumentations.VerticalFlip()]


def _iterate_transforms(step: Any) -> Iterator[Any]:
    yield step
    for child in getattr(step, "transforms", ()):
        yield from _iterate_transforms(child)


def _check_serializable(step: Any) -> None:
    """Check that a user's transform stores each argument under its name, where albumentations serialises it from."""
    if isinstance(step, albumentations.BasicTransform) and not type(step).__module__.startswith("albumentations."):
        for name in step.get_transform_init_args_names():
            if not hasattr(step, name):
                raise InputError(f"{type(step).__name__} must set self.{name}: caches and checkpoints record it")


class Pipeline:
    """A crop to ``size``, central or random with ``crop_scale``, and then ``transforms``.

    With ``crop_last``, the random crop follows the transforms. ``resize_mode`` applies first, and ``bit_depth`` is
    that with which its 16-bit images must be decoded.
    """

    resize_mode: ResizeMode = "crop"
    bit_depth: int | None = None

    def __init__(
        self, size: Size, transforms: Sequence[Transform], crop_scale: CropScale | None = None, crop_last: bool = False
    ) -> None:
        self.size = size
        self.random_crop = crop_scale is not None
        crop = [albumentations.RandomResizedCrop(size, scale=crop_scale)] if crop_scale else []
        self.steps = albumentations.Compose([*transforms, *crop] if crop_last else [*crop, *transforms])

    def with_decoding(self, resize_mode: ResizeMode, bit_depth: int | None) -> Self:
        """Return a copy with these settings."""
        other = copy.copy(self)
        other.resize_mode = resize_mode
        other.bit_depth = bit_depth
        return other

    @property
    def cache_key_fields(self) -> dict[str, Any]:
        """All that its output depends on, except the image and the seed."""
        decoding = {"version": PIXELS_VERSION, "resize_mode": self.resize_mode, "bit_depth": self.bit_depth}
        return {"size": self.size, "transforms": self.describe(), "code": self.hash_user_code(), **decoding}

    @disable_opencv_threads()
    def __call__(self, pixels: np.ndarray, seed: int = 0) -> np.ndarray:
        pixels = match_aspect_ratio(pixels, self.size, self.resize_mode)
        if not self.random_crop:
            pixels = crop_centre(pixels, self.size)
        if not self.steps.transforms:
            return pixels
        # One stream that the transforms draw from in turn. set_random_seed would give each the same numbers.
        self.steps.set_random_state(np.random.default_rng(seed), random.Random(seed))
        pixels = self.steps(image=pixels)["image"]
        if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8:
            raise InputError("Transforms must return uint8: remove Normalize and ToTensorV2; the network does both")
        if pixels.ndim == 2 or pixels.shape[2] == 1:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        return crop_centre(pixels, self.size)

    def describe(self) -> list[dict[str, Any]]:
        """Serialise the transforms to plain data."""
        for step in _iterate_transforms(self.steps):
            _check_serializable(step)
        return [albumentations.to_dict(step) for step in self.steps.transforms]

    def hash_user_code(self) -> str:
        return hash_user_code(type(step).__module__ for step in _iterate_transforms(self.steps))

    @classmethod
    def from_description(cls, size: Size, description: list[dict[str, Any]]) -> "Pipeline":
        # from_dict looks names up in the albumentations registry and imports nothing.
        return cls(size, [albumentations.from_dict(step) for step in description])
