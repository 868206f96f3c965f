"""The search for near-duplicates among many copies of one photograph."""

import cv2
import numpy as np
import pandas as pd
import pytest

from noisyderm.images.near_duplicates import find_near_duplicates
from noisyderm.io.files import DataFile, compute_file_digests
from noisyderm.splits import merge_group_pairs


@pytest.mark.parametrize(("photograph_count", "copy_count"), [(3, 12), (2, 50)])
def test_all_copies_of_a_photograph_are_connected(tmp_path, photograph_count, copy_count):
    rng = np.random.default_rng(0)
    files = []
    for photograph in range(photograph_count):
        pixels = cv2.resize(rng.uniform(30, 200, (24, 32, 3)), (160, 120), interpolation=cv2.INTER_CUBIC)
        for copy in range(copy_count):
            crop = pixels[10:-12, 14:-16] if copy % 2 else pixels
            files.append(DataFile(str(tmp_path / f"{photograph}_{copy}.png")))
            cv2.imwrite(files[-1].path, (crop * rng.uniform(0.8, 1.1)).clip(0, 255).astype(np.uint8))
    pairs = find_near_duplicates(pd.DataFrame({"file": files, "digest": compute_file_digests(files)}))
    indices = np.arange(len(files))
    clusters = merge_group_pairs(pd.Series(indices), pairs["first"].to_numpy(), pairs["second"].to_numpy())
    assert clusters.tolist() == (indices // copy_count * copy_count).tolist()
