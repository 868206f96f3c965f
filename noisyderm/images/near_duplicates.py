"""The cached search for near-duplicates: register candidate pairs by keypoints, and correlate their fine detail."""

from collections.abc import Callable

import cv2
import numpy as np
import pandas as pd
from filelock import FileLock

from noisyderm.images import keypoints as sift
from noisyderm.images.decoding import disable_opencv_threads
from noisyderm.io.array_cache import CachedArrays, compute_digest, read_cached_array
from noisyderm.io.files import DataFile, map_in_threads
from noisyderm.io.storage import write_atomically
from noisyderm.splits import merge_group_pairs

MIN_SIMILARITY = 0.6
_VERSION = 2
_MIN_INLIERS = 4
# With inlier penalties. The full affine model covers resizing to a square, but any three points fit it.
_ESTIMATORS = ((cv2.estimateAffinePartial2D, 0), (cv2.estimateAffine2D, 2))
_TILE_SIZE = 12
_MIN_OVERLAP = 0.2
_MIN_VARIANCE = 0.1  # in grey levels; a tile below it has no texture


def _estimate_transform(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """Return the affine transform, with any flip, that maps the most keypoints of ``first`` onto ``second``."""
    best_matrix = None
    best_score = _MIN_INLIERS - 1
    for flip, permutation in ((1, slice(None)), (-1, sift.MIRROR_PERMUTATION)):
        similarity = sift.normalize_descriptors(first)[:, permutation] @ sift.normalize_descriptors(second).T
        matched = np.flatnonzero(similarity.max(1) > 0.9)
        pairs = np.unique(np.hstack([first[matched, :2], second[similarity[matched].argmax(1), :2]]), axis=0)
        if len(pairs) <= best_score:
            continue
        source, target = map(np.copy, np.hsplit((pairs * [flip, 1, 1, 1]).astype(np.float32), 2))
        for estimate_affine, penalty in _ESTIMATORS:
            matrix, inliers = estimate_affine(source, target, ransacReprojThreshold=4, maxIters=200)
            if matrix is not None and inliers.sum() - penalty > best_score and 0.2 < np.linalg.det(matrix[:, :2]) < 5:
                best_matrix = matrix * [flip, 1, 1]
                best_score = int(inliers.sum()) - penalty
    return best_matrix


def _extract_detail(grey: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(grey, (0, 0), 1) - cv2.GaussianBlur(grey, (0, 0), 2.5)


def _compute_correlation(fixed: np.ndarray, moving: np.ndarray, matrix: np.ndarray) -> float:
    """Return the median correlation over tiles, so that a shared frame, ruler or outline is not enough."""
    size = fixed.shape[::-1]

    def average_tiles(values: np.ndarray) -> np.ndarray:
        return cv2.resize(values, [max(1, side // _TILE_SIZE) for side in size], interpolation=cv2.INTER_AREA)

    warped = cv2.warpAffine(moving, matrix, size, borderMode=cv2.BORDER_REFLECT)
    details = [_extract_detail(image) for image in (fixed, warped)]
    variances = [average_tiles(detail**2) for detail in details]
    is_overlap = average_tiles(cv2.warpAffine(np.ones_like(moving), matrix, size)) > 0.9
    is_overlap[[0, -1]] = is_overlap[:, [0, -1]] = False  # border tiles hold frames and captions
    is_textured = is_overlap & (np.maximum(*variances) > _MIN_VARIANCE)
    if is_overlap.mean() < _MIN_OVERLAP or is_textured.sum() < 6:
        return 0.0
    correlations = average_tiles(details[0] * details[1]) / np.sqrt(variances[0] * variances[1] + 1e-9)
    return float(np.median(correlations[is_textured]))


def _compute_similarity(files: list[DataFile], keypoints: list[np.ndarray]) -> float:
    """Return the similarity of two images: near 1 for near-duplicates, and 0 if they cannot be registered."""
    matrix = _estimate_transform(*keypoints)
    if matrix is None:
        return 0.0
    first, second = (sift.load_small_grayscale(file).astype(np.float32) for file in files)
    matrix = np.hstack([matrix[:, :2] / max(first.shape), matrix[:, 2:] / 255]) * max(second.shape)
    if abs(np.linalg.det(matrix[:, :2])) > 1:  # warp onto the image of lower resolution
        return max(0.0, _compute_correlation(first, second, cv2.invertAffineTransform(matrix)))
    return max(0.0, _compute_correlation(second, first, matrix))


def _search_pairs(keypoints: CachedArrays, compare_pair: Callable[[list[int]], float]) -> np.ndarray:
    """Return two image indices and a similarity for enough pairs to connect all copies of each photograph.

    In a large cluster of copies, all nearest neighbours of an image are in the cluster. So each such cluster is
    reduced to one image, which is searched for again, until no clusters merge.
    """
    points, image_indices = sift.project_descriptors(keypoints)
    clusters = np.arange(len(keypoints))  # the first image of each image's cluster
    is_indexed = is_query = np.ones(len(keypoints), bool)
    pairs: list[np.ndarray] = [np.empty((0, 3))]
    while is_query.any():
        candidates = sift.find_candidate_pairs(points, image_indices, is_indexed, is_query)
        scored = np.column_stack([candidates, list(map_in_threads(compare_pair, candidates.tolist()))])
        pairs.append(scored[scored[:, 2] >= MIN_SIMILARITY])
        first, second = pairs[-1][:, :2].astype(int).T
        clusters = merge_group_pairs(pd.Series(clusters), first, second)
        is_large = np.bincount(clusters)[clusters] > sift.NEIGHBOUR_COUNT
        is_first = clusters == np.arange(len(clusters))
        is_indexed = is_first | ~is_large
        is_query = is_first & is_large & np.isin(clusters, clusters[first])
    return np.concatenate(pairs)


@disable_opencv_threads()
def _load_or_search_pairs(rows: pd.DataFrame) -> np.ndarray:
    """Return two row indices and a similarity for each near-duplicate pair among ``rows``, which are distinct."""
    keypoints = sift.load_keypoints(rows)
    files = rows["file"].tolist()
    path = keypoints.path.with_name(f"pairs-{compute_digest([rows['digest'].tolist(), _VERSION])}.npy")

    def compare_pair(pair: list[int]) -> float:
        return _compute_similarity([files[index] for index in pair], [keypoints[index][0] for index in pair])

    with FileLock(path.with_suffix(".lock")):
        pairs = read_cached_array(path)
        if pairs is None or pairs.shape[1:] != (3,) or not (pairs[:, 2] >= MIN_SIMILARITY).all():
            pairs = _search_pairs(keypoints, compare_pair)
            with write_atomically(path) as temporary_path:
                np.save(temporary_path, pairs)
    return pairs


def find_near_duplicates(rows: pd.DataFrame) -> pd.DataFrame:
    """Return ``first`` and ``second``, from the index of ``rows``, and their ``similarity``: 1 for identical files."""
    distinct = rows.drop_duplicates("digest").sort_values("digest")  # so that file names do not affect the result
    pairs = _load_or_search_pairs(distinct)
    first, second = distinct.index.to_numpy()[pairs[:, :2].astype(int).T]
    similar = pd.DataFrame({"first": first, "second": second, "similarity": pairs[:, 2]})
    repeats = rows["digest"][rows["digest"].duplicated()]
    originals = pd.Series(distinct.index, distinct["digest"])[repeats].to_numpy()
    identical = pd.DataFrame({"first": originals, "second": repeats.index, "similarity": 1.0})
    return pd.concat([identical, similar], ignore_index=True)
