"""Image embeddings, for outlier scores and nearest neighbours."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from noisyderm.estimation.ensembles import split_indices

OUTLIER_THRESHOLD = 6.0
_DIMENSION_COUNT = 256
_MAX_REFERENCE_COUNT = 4096
_CHUNK_SIZE = 1024
_NEIGHBOUR_FRACTION = 0.03  # of the reference images; a smaller cluster of outliers still gets high scores


class EmbeddingIndex:
    """Distances between standardised features, through a random projection, which keeps rare directions too."""

    def __init__(self, read_features: Callable[[np.ndarray], Tensor], rows: pd.DataFrame) -> None:
        train_indices = np.flatnonzero(rows["split"] != "test")
        self.reference_indices = train_indices[:: 1 + len(train_indices) // _MAX_REFERENCE_COUNT]
        self.index = rows.index
        std, mean = torch.std_mean(read_features(self.reference_indices).float(), 0)
        projection = torch.randn(len(mean), _DIMENSION_COUNT, generator=torch.Generator().manual_seed(0))
        projection /= (std + 0.01 * std.mean() + 1e-12)[:, None]
        self.points = torch.empty(len(rows), _DIMENSION_COUNT)
        for indices in split_indices(len(rows), _CHUNK_SIZE):
            self.points[indices] = (read_features(indices).float() - mean) @ projection

    def compute_outlier_scores(self) -> pd.Series:
        """Return each image's k-nearest-neighbour distance, in robust standard deviations above the median."""
        reference = self.points[torch.from_numpy(self.reference_indices)]
        rank = min(len(reference), max(12, round(_NEIGHBOUR_FRACTION * len(reference))))
        distances = np.empty(len(self.points), np.float32)  # one array: small results would pin freed chunks' memory
        for indices in split_indices(len(distances), _CHUNK_SIZE):
            distances[indices] = torch.cdist(self.points[indices], reference).kthvalue(rank).values.numpy()
        median = np.median(distances[self.reference_indices])
        std = 1.4826 * np.median(np.abs(distances[self.reference_indices] - median))
        return pd.Series((distances - median) / max(std, 1e-6 * median, 1e-12), self.index)

    def find_nearest(self, row: int, candidates: np.ndarray, count: int) -> list[int]:
        """Return the ``count`` candidates nearest to ``row``; all are rows of the data's table."""
        offsets = self.points[self.index.get_indexer(candidates)] - self.points[self.index.get_loc(row)]
        return candidates[offsets.square().sum(1).argsort()[:count].numpy()].tolist()
