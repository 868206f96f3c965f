"""The stored form of classes × classes matrices."""

import json

import numpy as np
import pytest
from scipy.sparse import coo_array

from noisyderm.statistics.matrices import decode_matrix, encode_matrix


@pytest.mark.parametrize("dtype", [int, np.float32])
def test_matrix_of_256_classes_stays_a_nested_list(dtype):
    matrix = (10 * np.random.default_rng(0).random((256, 256))).astype(dtype)
    assert (
        json.dumps(encode_matrix(matrix)) == json.dumps(encode_matrix(coo_array(matrix))) == json.dumps(matrix.tolist())
    )


def test_sparse_counts_are_exact():
    true, predicted = np.random.default_rng(0).integers(290, size=(2, 3000))
    counts = coo_array((np.ones(3000, int), (true, predicted)), (300, 300))
    encoded = json.loads(json.dumps(encode_matrix(counts)))
    assert encoded == encode_matrix(counts.toarray()) and len(encoded["values"]) < 3000
    np.testing.assert_array_equal(decode_matrix(encoded), counts.toarray(), strict=True)


def test_counts_of_5000_classes_take_under_a_megabyte():
    true, predicted = np.random.default_rng(0).integers(5000, size=(2, 20_000))
    counts = coo_array((np.ones(20_000, int), (true, predicted)), (5000, 5000))
    assert len(json.dumps(encode_matrix(counts), indent=1)) < 1e6


def test_large_transition_matrix_keeps_largest_entries_and_row_sums():
    matrix = 0.7 * np.eye(300) + 0.3 * np.random.default_rng(0).dirichlet(np.full(300, 0.05), 300)
    encoded = json.loads(json.dumps(encode_matrix(matrix)))
    decoded = decode_matrix(encoded)
    assert len(encoded["values"]) == 3000 and decoded.sum(1) == pytest.approx(1)
    np.testing.assert_array_equal(np.sort(decoded)[:, -10:], np.sort(matrix)[:, -10:])
    np.testing.assert_array_equal(decoded.diagonal(), matrix.diagonal())
