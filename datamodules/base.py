"""The base data module: its settings, and Lightning's hooks."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerStatus
from torch import Tensor
from torch.utils.data import DataLoader

from datamodules.inputs.batches import FeatureBatches
from datamodules.inputs.loaders import create_loader, get_rank_and_world_size
from datamodules.inputs.providers import InputProvider
from datamodules.inputs.samplers import EvaluationBatchSampler, SampledOrders, SamplerCallable, TrainBatchSampler
from datamodules.noise import Noise
from datamodules.stages import DataStages
from noisyderm.contracts import EstimatorInputs, FeatureRequest, InputConsumer, InputRequest
from noisyderm.errors import InputError
from noisyderm.estimation.observed_labels import ObservedLabels, assign_folds
from noisyderm.images.augmentation import Pipeline, Transform, create_default_transforms
from noisyderm.images.decoding import MAX_SIDE
from noisyderm.labels import get_label_array
from noisyderm.optimization import choose_batch_size
from noisyderm.provenance import Provenance, compute_image_hashes


class NoisyDataModule(DataStages, LightningDataModule):
    """Base of all data sets: a subclass sets ``root`` and implements ``read_rows``.

    Args:
        noise: Corrupts the training and validation labels; never the test labels.
        clean_validation: Leave the validation labels uncorrupted.
        image_size: The network's input: one side of a square, or height and width.
        batch_size: The global batch, divided among all devices; null gives about 32 steps per epoch, within 16 to 256.
        val_fraction: Fraction of the training images held out for validation, by group.
        test_fraction: Fraction held out for testing, by group, if the data name no test set.
        split_seed: Seed of the split, apart from the run's so that all runs share one split.
        crop_scale: Range of the fraction of an image that a random training crop keeps; null for the central crop.
        train_transforms: albumentations transforms that follow that crop; by default a rotation and flips.
        eval_transforms: albumentations transforms that follow the central crop of evaluation and prediction; by
            default those that the model was trained with, if any.
        num_workers: Loader processes for each device; by default none on a CPU, and the spare cores with a GPU.
        seed: Of the noise, the batch order and the augmentation; by default that of ``seed_everything``, or 0.
        sampler: A torch sampler of training rows, built from the given labels; by default a shuffle.
        crop_last: Take the random crop after train_transforms, as many torchvision recipes do.
        multi_label: An image may have any number of classes. If this is not set, a label such as a|b is refused.
        join_copies: Search for near-duplicates, and keep them on one side of the split; by default yes, except for
            ISIC 2018 and the demo, whose groups are known.
        skip_unusable: Leave out, and list, invalid rows, unreadable images and classes of one image.
        resize_mode: How an image gets the aspect ratio of image_size: padded with black, stretched, or cropped; by
            default padded, or as the model was trained.
        exclude: Glob patterns of files to leave out, matched against the file name and against the path under root.
        group_pattern: A regular expression on the path under root that names the patient; "" for none. By default
            patients are inferred from the paths and from DICOM headers.
    """

    def __init__(
        self,
        noise: Noise | None = None,
        clean_validation: bool = False,
        image_size: int | tuple[int, int] = 224,
        batch_size: int | None = 64,
        val_fraction: float = 0.1,
        test_fraction: float = 0.15,
        split_seed: int = 0,
        crop_scale: tuple[float, float] | None = (0.4, 1.0),
        train_transforms: list[Transform] | None = None,
        eval_transforms: list[Transform] | None = None,
        num_workers: int | None = None,
        seed: int | None = None,
        sampler: SamplerCallable | None = None,
        crop_last: bool = False,
        multi_label: bool | None = None,
        join_copies: bool | None = None,
        skip_unusable: bool = False,
        resize_mode: Literal["pad", "stretch", "crop"] | None = None,
        exclude: list[str] | None = None,
        group_pattern: str | None = None,
    ) -> None:
        LightningDataModule.__init__(self)
        size = (image_size, image_size) if isinstance(image_size, int) else (image_size[0], image_size[1])
        if not 1 <= min(size) <= max(size) <= MAX_SIDE:
            raise InputError(f"image_size is {image_size}, but a side must have from 1 to {MAX_SIDE:,} pixels")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be positive, not {batch_size}")
        for name, value in {"num_workers": num_workers, "seed": seed, "split_seed": split_seed}.items():
            if value is not None and value < 0:
                raise InputError(f"{name} must be at least 0, not {value}")
        split_settings = (val_fraction, test_fraction, split_seed)
        super().__init__(size, noise, clean_validation, *split_settings, seed, multi_label, join_copies, skip_unusable)
        train_transforms = create_default_transforms() if train_transforms is None else train_transforms
        self.train_pipeline = Pipeline(size, train_transforms, crop_scale, crop_last)
        self.eval_transforms = eval_transforms
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.sampler = sampler
        self.first_epoch = 0
        self.resize_mode = resize_mode
        self.exclude = exclude or []
        self.group_pattern = group_pattern

    @property
    def _running_trainer(self) -> Trainer | None:
        return self.trainer if self.trainer and self.trainer.state.status == TrainerStatus.RUNNING else None

    @property
    def _request(self) -> InputRequest | None:
        """That of the running model. It is never stored, so no loader outlives its model."""
        trainer = self._running_trainer
        if trainer and isinstance(trainer.lightning_module, InputConsumer):
            return trainer.lightning_module.build_input_request(trainer)
        return None

    def _build_pipelines(self, request: InputRequest | None) -> tuple[Pipeline, Pipeline]:
        """Build the training and evaluation pipelines. A trained model keeps its resize mode and bit depth."""
        provenance = request.provenance if request else Provenance()
        if self.eval_transforms is None:
            eval_pipeline = Pipeline.from_description(self.size, provenance.eval_transforms)
        else:
            eval_pipeline = Pipeline(self.size, self.eval_transforms)
        stored = provenance if provenance.data_identity else self.stored_provenance
        resize_mode = self.resize_mode or (stored.resize_mode if stored else "pad")
        bit_depth = stored.bit_depth if stored else self.bit_depth
        train_pipeline = self.train_pipeline.with_decoding(resize_mode, bit_depth)
        return train_pipeline, eval_pipeline.with_decoding(resize_mode, bit_depth)

    def _create_provider(self, request: InputRequest | None) -> InputProvider:
        if request is None:
            return InputProvider(*self._build_pipelines(None))
        if request.multi_label != self.multi_label:
            raise InputError(f"The model has multi_label={request.multi_label}, but the data have {self.multi_label}")
        if request.image_size != self.size:
            raise InputError(f"The model takes images of size {request.image_size}, but image_size is {self.size}")
        return InputProvider(*self._build_pipelines(request), request.features, request.second_view)

    def _select_train_rows(self, request: InputRequest | None) -> pd.DataFrame:
        """Select the training rows; unlabelled ones only if the request has their out-of-fold probabilities."""
        if request and "held_out" in request.sample_arrays:
            return self.table[self.table["split"] == "train"]
        return self.part("train")

    # The ``TrainingData`` protocol.

    def build_caches(self, request: InputRequest | None) -> None:
        """Build the image and feature caches, which depend on neither the noise nor the seed."""
        self._create_provider(request).build_caches(self.table)

    def get_train_labels(self, column: Literal["given", "original"]) -> Tensor:
        return torch.from_numpy(get_label_array(self._select_train_rows(self._request), column))

    def sample_features(self) -> Tensor | None:
        """Return the features of a few thousand training images, or ``None`` if the model takes images."""
        return self._create_provider(self._request).sample_features(self.part("train"))

    def build_estimator_inputs(
        self, features: FeatureRequest | None, splits: Sequence[str], include_test: bool, fold_count: int | None
    ) -> EstimatorInputs:
        """Collect the rows of ``splits`` in the table's order; with ``include_test``, the test rows follow them."""
        train_rows = self.table[self.table["split"].isin(splits)]
        rows = pd.concat([train_rows, self.table[self.table["split"] == "test"]]) if include_test else train_rows
        fold_count = fold_count or min(5 if features else 3, train_rows["group"].nunique())
        labels = ObservedLabels(
            given=torch.tensor(get_label_array(rows, "given")),
            verified=torch.tensor(self.split_table.is_certain(rows).to_numpy()),
            ratings=torch.tensor(self.split_table.encode_ratings(rows)),
            group=torch.tensor(pd.factorize(rows["group"])[0]),
            fold_indices=torch.tensor(assign_folds(train_rows, fold_count, self.seed)),
            class_count=len(self.classes),
        )
        provider = InputProvider(*self._build_pipelines(self._request), features)
        open_reader = partial(provider.open_reader, rows)
        return EstimatorInputs(open_reader, labels, self.seed, rows["digest"].tolist(), provider.cache_key_fields)

    def open_embedding_reader(self, features: FeatureRequest | None, rows: pd.DataFrame) -> Callable[..., Tensor]:
        """Return a function from indices into ``rows`` to vectors: the first view's features, or else thumbnails."""
        if features is None:
            return lambda indices: torch.from_numpy(self.load_thumbnails(rows.iloc[indices]))
        read = InputProvider(*self._build_pipelines(self._request), features).open_reader(rows)
        return lambda indices: read(indices, np.zeros(len(indices), int))

    def build_provenance(self, previous: Provenance) -> Provenance:
        """Describe these data for a model's checkpoints. Images that it has seen in ``previous`` stay seen."""
        seen = compute_image_hashes(self.table[self.table["split"] != "test"])
        _, pipeline = self._build_pipelines(self._request)
        return Provenance(
            data_identity=self.clean_split.identity,
            labels_identity=self.split_table.labels_identity,
            eval_transforms=pipeline.describe(),
            resize_mode=pipeline.resize_mode,
            bit_depth=pipeline.bit_depth,
            prediction_columns=self.prediction_columns,
            seen_images=torch.cat([seen, seen if previous.seen_images is None else previous.seen_images]).unique(),
            joined_copies=compute_image_hashes(self.rows)[torch.from_numpy(self.joined_pairs)],
        )

    # Lightning's hooks.

    def prepare_data(self) -> None:
        """Download and read the data and, before training, build the caches of every split."""
        _ = self.rows
        if self._running_trainer and self._running_trainer.state.fn == "fit":
            self.build_caches(self._request)

    def setup(self, stage: str | None = None) -> None:
        if stage != "fit":
            return
        self.first_epoch = 0
        if self.given_seed is None:  # seed_everything may have been called since the last run
            self._reset_stages("seed")
        if (request := self._request) and request.classes != self.classes:
            raise InputError(f"The model's classes are {request.classes}, but the data's are {self.classes}")

    def train_dataloader(self) -> DataLoader:
        request = self._request
        trainer = self._running_trainer
        rows = self._select_train_rows(request)
        batches = self._create_provider(request).build_train_batches(rows, request.sample_arrays if request else {})
        batch_size = self.batch_size or choose_batch_size(len(rows))
        labels = torch.tensor(batches.targets, dtype=torch.int8 if self.multi_label else torch.int64)
        orders = SampledOrders(self.sampler, labels, self.seed) if self.sampler else None
        sampler = TrainBatchSampler(len(rows), batch_size, self.seed, *get_rank_and_world_size(trainer), orders)
        sampler.set_epoch(self.first_epoch)
        return create_loader(batches, sampler, trainer, self.num_workers, max_workers=16)

    def _select_scored_rows(self, split: str, request: InputRequest | None) -> pd.DataFrame:
        """Select the rows to evaluate, with ``given`` encoded by the model's classes."""
        if request is None or (self._running_trainer and self._running_trainer.state.fn == "fit"):
            return self.part(split)
        provenance = request.provenance
        if provenance.data_identity not in (None, self.clean_split.identity):
            rows = self.image_list.rows
            rows = provenance.select_external_rows(rows[self.encoder.is_labelled(rows["label"])], split)
            return rows.assign(given=list(self.encoder.encode(rows["label"], request.classes)))
        rows = self.part(split)
        if split == "test" and not self.allows_leaks:  # the model may have been trained on other data before these
            provenance.check_unseen_images(rows)
        if provenance.data_identity is None and not (self.rows["split"] == split).any():
            message = f"The model's training data are unknown, so only the {len(rows):,} held-out images count"
            warnings.warn(message, stacklevel=2)
        names = pd.Series(self.encoder.decode(get_label_array(rows, "given"), self.classes))
        return rows.assign(given=list(self.encoder.encode(names, request.classes)))

    def _create_eval_loader(self, split: str, pad_ranks: bool = True) -> DataLoader:
        request = self._request
        trainer = self._running_trainer
        batches = self._create_provider(request).build_eval_batches(self._select_scored_rows(split, request))
        # Not self.batch_size: the global batch need not fit on one device.
        image_batch_size = request.inference_batch_size if request else 32
        batch_size = 512 if isinstance(batches, FeatureBatches) else image_batch_size
        sampler = EvaluationBatchSampler(len(batches.targets), batch_size, *get_rank_and_world_size(trainer), pad_ranks)
        return create_loader(batches, sampler, trainer, self.num_workers, max_workers=3)

    def val_dataloader(self) -> DataLoader:
        return self._create_eval_loader("val")

    def test_dataloader(self) -> DataLoader:
        return self._create_eval_loader("test")

    def predict_dataloader(self) -> DataLoader:
        """Load the images that ``test_dataloader`` scores, in the order of their names."""
        return self._create_eval_loader("test", pad_ranks=False)

    def state_dict(self) -> dict[str, Any]:
        # Not current_epoch: a checkpoint is saved at the end of an epoch, before that counts it.
        return {"epochs_done": self.trainer.fit_loop.epoch_progress.current.processed}  # type: ignore[union-attr]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Workers start fetching before Lightning tells the sampler which epoch a resumed run is in.
        self.first_epoch = state_dict["epochs_done"]
