"""The JSON form of a classes × classes matrix, whose size must not grow with the square of the class count."""

from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array, sparray

MAX_DENSE_CLASSES = 256
_ENTRIES_PER_ROW = 10


class SparseMatrix(TypedDict):
    rows: list[int]
    columns: list[int]
    values: list[int | float]
    fill: list[int | float]  # for each row, the value of the entries that are not listed


type EncodedMatrix = list[list[int | float]] | SparseMatrix


def encode_matrix(matrix: ArrayLike | sparray) -> EncodedMatrix:
    """Return nested lists up to ``MAX_DENSE_CLASSES`` rows, and a ``SparseMatrix`` above that.

    Integer counts are exact. Floats keep each row's largest entries, and the mean of the others preserves its sum.
    """
    entries = coo_array(matrix) if isinstance(matrix, sparray) else np.asarray(matrix)
    size = entries.shape[0]
    if size > MAX_DENSE_CLASSES and entries.dtype.kind != "f":
        counts = coo_array(entries).tocsr().tocoo()  # sums duplicate entries
        rows, columns = (indices.tolist() for indices in counts.coords)
        return SparseMatrix(rows=rows, columns=columns, values=counts.data.tolist(), fill=[0] * size)
    dense = entries.toarray() if isinstance(entries, coo_array) else entries
    return dense.tolist() if size <= MAX_DENSE_CLASSES else _encode_largest_entries(dense)


def _encode_largest_entries(matrix: np.ndarray) -> SparseMatrix:
    columns = np.argpartition(matrix, -_ENTRIES_PER_ROW, axis=1)[:, -_ENTRIES_PER_ROW:]
    values = np.take_along_axis(matrix, columns, axis=1)
    fill = (matrix.sum(1, float) - values.sum(1, float)) / (len(matrix) - _ENTRIES_PER_ROW)
    rows = np.arange(len(matrix)).repeat(_ENTRIES_PER_ROW).tolist()
    return SparseMatrix(rows=rows, columns=columns.ravel().tolist(), values=values.ravel().tolist(), fill=fill.tolist())


def decode_matrix(encoded: EncodedMatrix) -> np.ndarray:
    """Return the dense array of either form."""
    if not isinstance(encoded, dict):
        return np.asarray(encoded)
    matrix = np.array(encoded["fill"])[:, None].repeat(len(encoded["fill"]), axis=1)
    matrix[encoded["rows"], encoded["columns"]] = encoded["values"]
    return matrix


def rank_off_diagonal(matrix: np.ndarray, count: int) -> list[tuple[int, int]]:
    """Return the row and column of the ``count`` largest off-diagonal entries; ties keep their order."""
    size = len(matrix)
    order = np.argsort(np.where(np.eye(size, dtype=bool), np.inf, -matrix), axis=None, kind="stable")
    return [divmod(index, size) for index in order[: min(count, size * (size - 1))].tolist()]
