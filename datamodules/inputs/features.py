"""The cache of a frozen backbone's features, with an entry for each view of each image."""

from collections.abc import Iterator
from itertools import batched

import numpy as np
import pandas as pd

from datamodules.inputs.batches import ImageBatches
from datamodules.inputs.loaders import create_loader
from datamodules.inputs.samplers import BatchPlan
from noisyderm.contracts import FeatureExtractor
from noisyderm.images.augmentation import Pipeline
from noisyderm.images.decoding import load_row_images
from noisyderm.io.array_cache import ArrayCache, CachedArrays
from noisyderm.provenance import compute_image_hashes


def load_features(
    rows: pd.DataFrame, pipeline: Pipeline, extractor: FeatureExtractor, view_count: int, augmented: bool = False
) -> CachedArrays:
    """Return the features of all rows in view 0, then in view 1, and so on, extracting those that are not cached.

    A view is a flip or, if ``augmented``, a draw of the pipeline's transforms.
    """

    def extract_missing(key_indices: list[int]) -> Iterator[np.ndarray]:
        views, indices = np.divmod(key_indices, len(rows))
        # From the content and not the run's seed, so that all runs share the cache.
        seeds = compute_image_hashes(rows).numpy() if augmented else None
        work = [
            (view, BatchPlan(batch, None if seeds is None else seeds[batch] + view))
            for view in pd.unique(views).tolist()
            for batch in map(np.array, batched(indices[views == view], extractor.batch_size))
        ]
        images = ImageBatches(
            np.zeros(len(rows), int), load_row_images(rows, pipeline.size, pipeline.bit_depth), pipeline
        )
        loader = create_loader(images, [plan for _, plan in work], extractor.device, workers=None, max_workers=16)
        for (view, _), batch in zip(work, loader, strict=True):
            yield extractor.extract_features(batch["inputs"], 0 if augmented else view).numpy()[:, None, None]

    key_fields = pipeline.cache_key_fields | {"augmented": augmented}
    prefixes = [f"{view:04x}" if augmented else str(view) for view in range(view_count)]
    keys = [prefix + digest[len(prefix) :] for prefix in prefixes for digest in rows["digest"].tolist()]
    cache = ArrayCache("features", extractor.cache_key_fields | key_fields, np.float16)
    return cache.load_or_compute(keys, extract_missing)
