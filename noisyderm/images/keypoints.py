"""The strongest SIFT keypoints of each image, and the search for image pairs with matching keypoints."""

import cv2
import numpy as np
import pandas as pd

from noisyderm.errors import InputError
from noisyderm.images.decoding import PIXELS_VERSION, decode_image
from noisyderm.io.array_cache import ArrayCache, CachedArrays
from noisyderm.io.files import DataFile, map_in_threads

_GRAYSCALE_AREA = 128 * 96
_KEYPOINT_COUNT = 32
NEIGHBOUR_COUNT = 3
_PCA_DIMENSIONS = 24
_MAX_PER_GRID_CELL = 4  # in a 4 × 4 grid, unless there are too few keypoints
_MIN_VOTES = 2
_MAX_CANDIDATES = 4  # per image
_AMBIGUOUS_VOTE = 0.25  # for a keypoint that many images share, as those of a caption
_MAX_COPY_DISTANCE = 0.025  # squared; in ISIC 2018, no image's median distance to the last neighbour is below 0.03
_CHUNK_IMAGES = 1000
_MAX_TREE_POINTS = 100_000

# A descriptor is 4 × 4 spatial bins × 8 orientations. This permutation gives that of the mirror image.
MIRROR_PERMUTATION = np.arange(128).reshape(4, 4, 8)[::-1][:, :, -np.arange(8)].ravel()


def load_small_grayscale(file: DataFile) -> np.ndarray:
    """Load a grayscale copy with a fixed pixel count, whatever the size of the image."""
    grey = cv2.cvtColor(decode_image(file, (112, 112)), cv2.COLOR_RGB2GRAY)
    scale = (_GRAYSCALE_AREA / grey.size) ** 0.5
    size = [max(1, round(side * scale)) for side in grey.shape[::-1]]
    return cv2.resize(grey, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)


def _detect_keypoints(file: DataFile) -> np.ndarray:
    """Return a row of x, y (in 255ths of the longer side) and the descriptor for each keypoint, zero-padded."""
    keypoints = np.zeros((1, _KEYPOINT_COUNT, 130), np.uint8)
    try:
        grey = load_small_grayscale(file)
    except InputError:  # reported later, with all other unreadable images
        return keypoints
    points, descriptors = cv2.SIFT.create(2 * _KEYPOINT_COUNT, contrastThreshold=0.004).detectAndCompute(grey, None)
    if points:
        coordinates = np.array([point.pt for point in points]) * 255 / max(grey.shape)
        strongest = np.argsort([-point.response for point in points], kind="stable")
        grid_cells = (coordinates[strongest] // 64 @ [1, 4]).astype(int)
        is_surplus = np.tril(grid_cells[:, None] == grid_cells).sum(1) > _MAX_PER_GRID_CELL  # else a caption takes all
        selected = strongest[np.argsort(is_surplus, kind="stable")][:_KEYPOINT_COUNT]
        keypoints[0, : len(selected)] = np.hstack([coordinates.round(), descriptors])[selected]
    return keypoints


def load_keypoints(rows: pd.DataFrame) -> CachedArrays:
    files = rows["file"].tolist()
    return ArrayCache("keypoints", {"version": PIXELS_VERSION}, np.uint8).load_or_compute(
        rows["digest"].tolist(), lambda indices: map_in_threads(_detect_keypoints, [files[i] for i in indices])
    )


def normalize_descriptors(keypoints: np.ndarray) -> np.ndarray:
    """Return the RootSIFT descriptors (Arandjelović and Zisserman, 2012)."""
    descriptors = keypoints[..., 2:].astype(np.float32)
    return np.sqrt(descriptors / descriptors.sum(-1, keepdims=True).clip(1))


def project_descriptors(keypoints: CachedArrays) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal components of all flip-invariant descriptors, and the image index of each."""
    table, rows = keypoints.as_table
    points = np.empty((len(rows) * _KEYPOINT_COUNT, _PCA_DIMENSIONS), np.float16)
    image_indices = np.empty(len(points), np.int32)
    axes = None
    count = 0
    for start in range(0, len(rows), _CHUNK_IMAGES):
        chunk = table[rows[start : start + _CHUNK_IMAGES], 0]
        images, slots = np.nonzero(chunk[..., 2:].any(2))
        if len(images) > NEIGHBOUR_COUNT:
            descriptors = normalize_descriptors(chunk[images, slots])
            mirrored = descriptors[:, MIRROR_PERMUTATION]
            invariant = np.hstack([(descriptors + mirrored)[:, :64], np.abs(descriptors - mirrored)[:, :64]])
            if axes is None:
                axes = np.linalg.eigh(np.cov(invariant.T))[1][:, ::-1][:, :_PCA_DIMENSIONS].astype(np.float32)
            points[count : count + len(images)] = invariant @ axes
            image_indices[count : count + len(images)] = start + images
            count += len(images)
    return points[:count], image_indices[:count]


def _split_points(points: np.ndarray, rows: np.ndarray, axis: int = 0) -> list[np.ndarray]:
    """Bisect ``rows`` along successive axes, so that each shard's search takes little memory and one core."""
    if len(rows) <= _MAX_TREE_POINTS:
        return [rows]
    halves = np.array_split(rows[np.argsort(points[rows, axis].astype(np.float32), kind="stable")], 2)
    return [shard for half in halves for shard in _split_points(points, half, axis + 1)]


def _find_neighbours(points: np.ndarray, is_query: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the nearest neighbours of each query, itself included.

    Returns:
        Their indices, whether each passes the ratio test (Lowe, 2004), and whether even the last is nearly identical.
    """
    cv2.setRNGSeed(0)
    points = points.astype(np.float32)
    index = cv2.flann.Index(points, {"algorithm": 1, "trees": 2})  # randomised k-d trees
    count = min(len(points), 2 * NEIGHBOUR_COUNT + 2)
    neighbours, distances = index.knnSearch(points[is_query], count, params={"checks": 24})
    is_distinct = distances[:, : NEIGHBOUR_COUNT + 1] < 0.5 * distances[:, -1:]
    return neighbours[:, : NEIGHBOUR_COUNT + 1], is_distinct, distances[:, -1] < _MAX_COPY_DISTANCE


def _select_pairs(
    images: np.ndarray, neighbours: np.ndarray, is_distinct: np.ndarray, min_votes: np.ndarray
) -> np.ndarray:
    """Return the image pairs with the most votes. Each keypoint votes for the images of its ``neighbours``."""
    image_count = len(min_votes)
    pairs, pair_indices = np.unique(images[:, None].astype(np.int64) * image_count + neighbours, return_inverse=True)
    votes = np.bincount(pair_indices.ravel(), np.where(is_distinct, 1, _AMBIGUOUS_VOTE).ravel())
    first, second = np.divmod(pairs, image_count)
    table = pd.DataFrame({"first": first, "second": second, "votes": votes})
    table = table[(first != second) & (votes >= min_votes[first])]
    table = table.sort_values("votes", ascending=False, kind="stable").groupby("first").head(_MAX_CANDIDATES)
    return table[["first", "second"]].to_numpy()


def find_candidate_pairs(
    points: np.ndarray, image_indices: np.ndarray, is_indexed: np.ndarray, is_query: np.ndarray
) -> np.ndarray:
    """Find image pairs that share keypoints, by an approximate nearest-neighbour search in about O(n log n).

    Args:
        points: From ``project_descriptors``.
        image_indices: The image of each point.
        is_indexed: A mask of the images to search in.
        is_query: A mask of those among them to search for.
    """
    is_query_point = is_query[image_indices]
    indexed_rows = np.flatnonzero(is_indexed[image_indices]).astype(np.int32)
    if len(indexed_rows) <= NEIGHBOUR_COUNT or not is_query_point.any():
        return np.empty((0, 2), int)
    neighbour_images = np.empty((len(points), NEIGHBOUR_COUNT + 1), np.int32)
    is_distinct = np.empty(neighbour_images.shape, bool)
    is_copied = np.zeros(len(points), bool)
    shards = [rows for rows in _split_points(points, indexed_rows) if is_query_point[rows].any()]
    results = map_in_threads(lambda rows: _find_neighbours(points[rows], is_query_point[rows]), shards)
    for rows, (neighbours, passes_ratio_test, has_identical_neighbours) in zip(shards, results, strict=True):
        queries = rows[is_query_point[rows]]
        neighbour_images[queries] = image_indices[rows[neighbours]]
        is_distinct[queries] = passes_ratio_test
        is_copied[queries] = has_identical_neighbours
    # The votes of an image with many copies are spread over all of them.
    has_many_copies = np.bincount(image_indices, is_copied - 0.5, len(is_query)) > 0
    min_votes = np.where(has_many_copies, 0, _MIN_VOTES)
    boundaries = np.searchsorted(image_indices, np.arange(_CHUNK_IMAGES, len(is_query), _CHUNK_IMAGES))
    arrays = (is_query_point, image_indices, neighbour_images, is_distinct)
    pairs = [
        _select_pairs(images[mask], neighbours[mask], passes_ratio_test[mask], min_votes)
        for mask, images, neighbours, passes_ratio_test in zip(*(np.split(a, boundaries) for a in arrays), strict=True)
    ]
    return np.unique(np.sort(np.concatenate(pairs), 1), axis=0)
