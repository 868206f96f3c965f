import albumentations
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DemoDataModule, ISIC2018DataModule, NoisyDataModule, SymmetricNoise
from datamodules.inputs.batches import ImageBatches
from datamodules.inputs.samplers import EvaluationBatchSampler, TrainBatchSampler
from noisyderm.errors import InputError
from noisyderm.images.augmentation import Pipeline


def load_epochs(isic, count=2, **options):
    loader = ISIC2018DataModule(str(isic), image_size=32, batch_size=20, **options).train_dataloader()
    for epoch in range(count):
        loader.sampler.set_epoch(epoch)
        yield list(loader)


def index_by_row(batches):
    return {
        row: image for batch in batches for row, image in zip(batch["index"].tolist(), batch["inputs"], strict=True)
    }


def test_augmentation_differs_by_epoch_and_not_by_worker(isic):
    single_process = list(load_epochs(isic, num_workers=0))
    torch.testing.assert_close(single_process, list(load_epochs(isic, num_workers=2)), rtol=0, atol=0)
    first, second = map(index_by_row, single_process)
    assert not any(first[row].equal(second[row]) for row in first.keys() & second.keys())
    assert single_process[0][0]["inputs"].dtype == torch.uint8 and single_process[0][0]["inputs"].shape == (
        20,
        3,
        32,
        32,
    )


def test_augmentation_seeds_are_per_sample_and_independent_of_rank(isic):
    data = ISIC2018DataModule(str(isic), image_size=32)
    one_image = [data.train_dataloader().dataset.images[0]] * 8
    batches = ImageBatches(np.zeros(8, int), one_image, data.train_pipeline, second_view=True)
    (global_batch,), *halves = (
        [batches[plan] for plan in TrainBatchSampler(8, 8, 0, *rank_and_size, None)]
        for rank_and_size in [(0, 1), (0, 2), (1, 2)]
    )
    assert len(torch.cat([global_batch["inputs"], global_batch["other_inputs"]]).unique(dim=0)) == 16
    assert torch.cat([half["inputs"] for (half,) in halves]).equal(global_batch["inputs"])


def test_noise_does_not_affect_batch_order(isic):
    (clean,) = load_epochs(isic, 1)
    (noisy,) = load_epochs(isic, 1, noise=SymmetricNoise(0.8))
    rows = torch.cat([batch["index"] for batch in noisy])
    assert rows.equal(torch.cat([batch["index"] for batch in clean])) and len(rows.unique()) == len(rows)


@given(st.integers(4, 200), st.integers(1, 10), st.integers(1, 4))
def test_ranks_partition_one_global_batch(size, per_rank, world_size):
    ranks = [
        list(TrainBatchSampler(size, per_rank * world_size, 0, rank, world_size, None)) for rank in range(world_size)
    ]
    assert ranks[0]
    single_process = TrainBatchSampler(size, len(ranks[0][0].rows) * world_size, 0, 0, 1, None)
    for global_batch, *plans in zip(single_process, *ranks, strict=True):
        assert len({len(plan.rows) for plan in plans}) == 1
        assert np.array_equal(global_batch.rows, np.concatenate([plan.rows for plan in plans]))


@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 8))
def test_evaluation_covers_every_row_with_equal_batch_counts(size, batch, world_size):
    ranks = [EvaluationBatchSampler(size, batch, rank, world_size) for rank in range(world_size)]
    assert len(set(map(len, ranks))) == 1
    assert {row for plans in ranks for plan in plans for row in plan.rows} == set(range(size))


def test_automatic_batch_size_grows_with_row_count():
    sizes = [DemoDataModule(lesions, batch_size=None).train_dataloader().sampler.batch_size for lesions in (100, 1100)]
    assert sizes == [16, 32]  # for about 90 and 1,000 training images


def test_transforms_draw_independent_random_numbers():
    corner = np.zeros((2, 2, 3), np.uint8) + 100
    corner[0, 0] = 150
    brightness = albumentations.RandomBrightnessContrast(contrast_limit=0, p=1)
    nested = albumentations.Sequential([albumentations.VerticalFlip()], p=1)
    pipeline = Pipeline((2, 2), [brightness, albumentations.HorizontalFlip(), nested])
    images = np.array([pipeline(corner, seed)[..., 0].ravel() for seed in range(2000)])
    corner_index = images.argmax(1)
    assert np.bincount(corner_index, minlength=4) / 2000 == pytest.approx([0.25] * 4, abs=0.04)
    correlations = np.corrcoef([images.min(1), corner_index % 2, corner_index // 2])
    assert np.abs(correlations - np.eye(3)).max() < 0.08


@pytest.mark.parametrize("name", ["num_workers", "seed", "split_seed"])
def test_negative_data_setting_raises_input_error(name):
    with pytest.raises(InputError, match=f"{name} must be at least 0, not -1"):
        NoisyDataModule(**{name: -1})
