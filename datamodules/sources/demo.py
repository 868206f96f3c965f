"""Synthetic lesions, for trying the tool without data. Their scores say nothing about real ones."""

import tomllib
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
from filelock import FileLock

from datamodules.base import NoisyDataModule
from noisyderm.errors import InputError
from noisyderm.io.files import DataFile
from noisyderm.io.storage import get_cache_root
from noisyderm.labels import SEPARATOR

_IMAGE_SIZE = 48
_APPEARANCES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
_SIGN_RATES = {"dots": 0.45, "hair": 0.35, "ink": 0.25, "ruler": 0.3, "veil": 0.4, "vessels": 0.35}


def draw_lesion(label: str, lesion: int, photograph: int) -> np.ndarray:
    """Draw a lesion as RGB pixels. Photographs of one lesion differ in angle, position and light."""
    appearance = _APPEARANCES[label]
    rng = np.random.default_rng([lesion])
    camera_rng = np.random.default_rng([lesion, photograph + 1])
    y, x = np.mgrid[-1 : 1 : _IMAGE_SIZE * 1j, -1 : 1 : _IMAGE_SIZE * 1j] + camera_rng.normal(0, 0.08, (2, 1, 1))
    angle = np.arctan2(y, x) + camera_rng.uniform(0, 2 * np.pi)
    raggedness, blotches, speckles = rng.lognormal(0, 0.6, 3) * appearance["irregularity"]
    waves = sum(rng.normal(0, 0.5) * np.sin(lobes * angle + rng.uniform(0, 2 * np.pi)) for lobes in range(2, 8))
    edge = rng.uniform(0.45, 0.7) * (1 + raggedness * waves)
    inside = (1 / (1 + np.exp((np.hypot(x, y) - edge) * 25)))[..., None]

    def draw_texture(resolution: int) -> np.ndarray:
        noise = camera_rng.normal(size=(resolution, resolution))
        return cv2.resize(noise, (_IMAGE_SIZE, _IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)[..., None]

    colour = rng.normal(appearance["colour"], 14) + rng.normal(0, 18)
    colour = colour + blotches * draw_texture(6) + speckles * draw_texture(24)
    skin = np.array([225, 180, 160]) + rng.normal(0, 12) + 4 * draw_texture(12)
    return ((inside * colour + (1 - inside) * skin) * camera_rng.uniform(0.9, 1.1)).clip(0, 255).astype(np.uint8)


def _sample_signs(lesion: int) -> list[str]:
    draws = np.random.default_rng([lesion, 2**20]).random(len(_SIGN_RATES))
    return [sign for (sign, rate), draw in zip(_SIGN_RATES.items(), draws, strict=True) if draw < rate]


def draw_signs(label: str, lesion: int, photograph: int) -> np.ndarray:
    """Draw a naevus with the signs that ``label`` lists."""
    pixels = draw_lesion("NV", lesion, photograph).copy()
    rng = np.random.default_rng([lesion, photograph, 2**20])
    signs = label.split(SEPARATOR)

    def sample_point(spread: int) -> list[int]:
        return (_IMAGE_SIZE // 2 + rng.integers(-spread, spread + 1, 2)).tolist()

    if "veil" in signs:
        cv2.circle(pixels, sample_point(5), int(rng.integers(4, 8)), (140, 155, 190), cv2.FILLED)
    if "ink" in signs:
        cv2.circle(pixels, sample_point(16), int(rng.integers(3, 6)), (110, 50, 160), cv2.FILLED)
    if "dots" in signs:
        for _ in range(8):
            cv2.circle(pixels, sample_point(9), 1, (35, 25, 20), cv2.FILLED)
    if "vessels" in signs:
        cv2.polylines(pixels, [np.array([sample_point(10) for _ in range(4)])], False, (215, 35, 45))
    if "hair" in signs:
        cv2.polylines(pixels, [np.array([sample_point(24) for _ in range(4)])], False, (250, 245, 200))
    if "ruler" in signs:
        top = int(rng.integers(4, _IMAGE_SIZE - 10))
        pixels[top : top + 5, ::4] = 10
    return pixels


class DemoDataModule(NoisyDataModule):
    """Seven imbalanced classes of synthetic lesions, drawn into the cache directory.

    With ``multi_label``, each lesion shows any number of six signs instead.

    Args:
        lesions: The number of lesions; every fifth is photographed twice.
    """

    synthetic = has_known_groups = True

    def __init__(self, lesions: int = 3000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if lesions < 100:
            raise InputError(f"lesions must be at least 100 to fill every class, not {lesions}")
        self.lesions = lesions
        self.root = get_cache_root() / f"demo-{lesions}-{'marked-lesions' if self.multi_label else 'lesions'}"
        self.draw_image = draw_signs if self.multi_label else draw_lesion

    def _generate_labels(self) -> list[str]:
        if self.multi_label:
            return [SEPARATOR.join(_sample_signs(lesion)) for lesion in range(self.lesions)]
        bounds = np.cumsum([appearance["proportion"] for appearance in _APPEARANCES.values()]) * self.lesions
        return np.array(list(_APPEARANCES))[np.searchsorted(bounds, np.arange(self.lesions) + 0.5)].tolist()

    def read_rows(self) -> pd.DataFrame:
        root = self.root.resolve()
        images = {
            root / f"demo_{lesion:06}_{photograph}.png": (label, lesion, photograph)
            for lesion, label in enumerate(self._generate_labels())
            for photograph in range(2 if lesion % 5 == 0 else 1)
        }
        with FileLock(self.root.with_suffix(".lock")):
            if not (root / "complete").exists():
                root.mkdir(exist_ok=True)
                for path, arguments in images.items():
                    path.write_bytes(cv2.imencode(".png", self.draw_image(*arguments)[..., ::-1])[1].tobytes())
                (root / "complete").touch()
        rows = [(DataFile(str(path)), label, f"lesion_{lesion}", "") for path, (label, lesion, _) in images.items()]
        return pd.DataFrame(rows, columns=["file", "label", "group", "split"])
