import albumentations
import cv2
import numpy as np
import pandas as pd
import pytest

from noisyderm.images.augmentation import Pipeline
from noisyderm.images.near_duplicates import find_near_duplicates
from noisyderm.io.files import DataFile, compute_file_digests


def test_pipeline_runs_single_threaded_and_restores_thread_count(request):
    def record_thread_count(image, **_):
        thread_counts.append(cv2.getNumThreads())
        return image

    thread_counts = []
    request.addfinalizer(lambda: cv2.setNumThreads(-1))
    cv2.setNumThreads(3)
    Pipeline((8, 8), [albumentations.Lambda(image=record_thread_count)])(np.zeros((16, 16, 3), np.uint8))
    assert thread_counts == [1]
    assert cv2.getNumThreads() == 3


@pytest.mark.parametrize("pattern", ["keypoints-*/pairs-*.npy", "keypoints-*/index.npy", "keypoints-*/data.bin"])
def test_truncated_near_duplicate_cache_is_rebuilt(tmp_path, monkeypatch, pattern):
    monkeypatch.setenv("NOISYDERM_CACHE", str(tmp_path))
    textures = np.random.default_rng(0).integers(256, size=(3, 24, 32, 3), dtype=np.uint8)
    files = [DataFile(str(tmp_path / f"{index}.png")) for index in range(4)]
    for file, texture in zip(files, [*textures, textures[0, :, ::-1]], strict=True):
        cv2.imwrite(file.path, cv2.resize(texture, (128, 96), interpolation=cv2.INTER_CUBIC))
    rows = pd.DataFrame({"file": files, "digest": compute_file_digests(files)})
    expected = find_near_duplicates(rows)
    assert sorted(expected[["first", "second"]].to_numpy().ravel()) == [0, 3]
    (path,) = tmp_path.glob(pattern)
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    pd.testing.assert_frame_equal(find_near_duplicates(rows), expected)
    assert path.read_bytes() == content
