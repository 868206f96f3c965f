"""The step before training: features of the untrained backbone go to ``estimate_label_noise``."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lightning_modules.hardware import create_autocast
from lightning_modules.networks.backbones import NetworkSettings
from lightning_modules.networks.feature_extractor import FeatureSettings, create_extractor
from lightning_modules.networks.network import FrozenNetwork, Network
from noisyderm.contracts import EstimatorInputs, FeatureRequest, InputReader, TrainingData
from noisyderm.estimation.cache import load_or_compute_estimate
from noisyderm.estimation.cross_validation import estimate_label_noise
from noisyderm.estimation.ensembles import FoldEnsemble, compute_cross_entropy, compute_principal_components
from noisyderm.estimation.noise_estimate import NoiseEstimate
from noisyderm.estimation.observed_labels import ObservedLabels

_NETWORK_EPOCHS = 6


class NetworkEnsemble(FoldEnsemble):
    """One whole network for each fold, to learn features where the backbone has random weights."""

    max_batch_size = 64  # all the networks' activations are held at once

    def __init__(self, settings: NetworkSettings, read: InputReader, precision: str, labels: ObservedLabels) -> None:
        super().__init__(labels)
        self.read_images = read
        self.class_count = labels.class_count
        self.precision = "32-true" if precision == "16-mixed" else precision  # unscaled gradients would underflow
        self.networks = [Network(settings) for _ in range(self.fold_count)]
        for fold, network in enumerate(self.networks):
            network.start_head(labels.compute_log_prior(), None)
            self.add_module(str(fold), network)

    def forward(self, rows: np.ndarray, augmentation_seeds: np.ndarray) -> Tensor:
        device = self.networks[0].pixel_mean.device
        images = self.read_images(rows, augmentation_seeds).to(device)
        logits = torch.zeros(self.fold_count, len(rows), self.class_count, device=device)
        for fold, network in enumerate(self.networks):
            train_mask = self.fold_indices[rows] != fold
            train_mask |= train_mask.sum() < 2  # BatchNorm needs two images; the loss ignores the network's own fold
            with create_autocast(device, self.precision):
                logits[fold, train_mask] = network(images[train_mask])[0]
        return logits

    def extract_features(self, row_count: int) -> Tensor:
        """Return every network's features of every row, shaped (fold, row, 1, feature)."""
        device = self.networks[0].pixel_mean.device
        parts = []
        for rows in torch.arange(row_count).split(32):
            images = self.read_images(rows.numpy(), None).to(device)
            with create_autocast(device, self.precision):
                parts.append(torch.stack([network.extract_features(images).float() for network in self.networks]))
        return torch.cat(parts, 1)[:, :, None]


@dataclass
class OutOfFoldEstimator:
    """Estimates label noise from the features of the backbone that ``network`` started from, which saw no label.

    If that backbone has random weights and is to be trained, each fold first trains a network of its own.
    """

    network: Network
    settings: FeatureSettings
    device: torch.device
    precision: str

    @cached_property
    def _frozen_network(self) -> Network | None:
        settings = self.network.settings
        layers = self.settings.held_out_layers or settings.layers
        if self.network.compute_fingerprint() and layers == settings.layers:
            return self.network
        if not settings.pretrained:
            return None
        with isolate_rng():  # training draws the same random numbers with and without this network
            return FrozenNetwork(replace(settings, layers=layers, drop_path=0.0))

    @property
    def features(self) -> FeatureRequest | None:
        """``None`` if the fold models take images."""
        if self._frozen_network is None:
            return None
        extractor = create_extractor(self._frozen_network, self.device, self.precision, self.settings.int8)
        return FeatureRequest(extractor, extractor, self.settings.cached_views, self.settings.cached_views)

    def estimate_noise(
        self, data: TrainingData, splits: Sequence[str], include_test: bool = False, fold_count: int | None = None
    ) -> NoiseEstimate:
        """Return the cached estimate for the rows of ``splits``. Test rows follow, and are scored but not fitted."""
        if features := self.features:
            key_fields = features.train_extractor.cache_key_fields | {"views": features.train_view_count}
        else:
            key_fields = vars(self.network.settings) | {"precision": self.precision}
        inputs = data.build_estimator_inputs(features, splits, include_test, fold_count)
        estimate = load_or_compute_estimate(inputs, key_fields, partial(self._compute_estimate, inputs))
        if self._frozen_network not in (None, self.network):
            self._frozen_network.cpu()  # type: ignore[union-attr]  # a second backbone would take training's memory
        return estimate

    def _compute_estimate(self, inputs: EstimatorInputs) -> NoiseEstimate:
        read = inputs.open_reader()
        labels = inputs.labels
        counts = (len(labels.given), labels.train_count)
        with isolate_rng(), torch.inference_mode(False), torch.enable_grad():
            torch.manual_seed(inputs.seed)
            if self._frozen_network:
                components = compute_principal_components(lambda rows: read(rows, None).to(self.device), *counts)[None]
            else:
                networks = NetworkEnsemble(self.network.settings, read, self.precision, labels)
                networks.fit(compute_cross_entropy, labels.given.to(self.device), _NETWORK_EPOCHS)
                fold_features = networks.extract_features(len(labels.given))
                components = torch.stack([compute_principal_components(f.__getitem__, *counts) for f in fold_features])
            return estimate_label_noise(components, labels)
