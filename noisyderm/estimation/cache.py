"""The disk cache of noise estimates."""

import json
import logging
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any

import numpy as np
from filelock import FileLock

from noisyderm.contracts import EstimatorInputs
from noisyderm.estimation.noise_estimate import NoiseEstimate
from noisyderm.io.array_cache import compute_digest
from noisyderm.io.storage import get_cache_root, write_atomically, write_text

logger = logging.getLogger(__name__)

_ESTIMATOR_VERSION = 3  # cached estimates of another version are not used


def load_or_compute_estimate(
    inputs: EstimatorInputs, model_key_fields: dict[str, Any], compute_estimate: Callable[[], NoiseEstimate]
) -> NoiseEstimate:
    """Load the estimate for these inputs and this model; compute and store it if it is absent or damaged."""
    key_fields = model_key_fields | inputs.cache_key_fields | {"estimator": _ESTIMATOR_VERSION}
    directory = get_cache_root() / f"estimates-{compute_digest(key_fields)[:16]}"
    labels = [np.asarray(getattr(inputs.labels, field.name)).tolist() for field in fields(inputs.labels)]
    path = directory / f"{compute_digest([inputs.image_digests, labels, inputs.seed])}.npz"
    directory.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        with suppress(OSError, EOFError, ValueError, zipfile.BadZipFile), path.open("rb") as file:
            stored = {name: array if array.ndim else array.item() for name, array in np.load(file).items()}
            return NoiseEstimate(**stored)
        logger.info(f"Estimating the noise in {len(inputs.image_digests):,} labels by cross-validation")
        estimate = compute_estimate()
        write_text(directory / "recipe.json", json.dumps(key_fields, default=str))
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, **vars(estimate))
        return estimate
