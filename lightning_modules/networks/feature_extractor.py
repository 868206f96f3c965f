"""A frozen backbone as the function that a data module calls to fill its feature cache."""

from dataclasses import dataclass
from functools import cache

import torch
from joblib import cpu_count
from torch import Tensor

from lightning_modules import hardware
from lightning_modules.networks import int8
from lightning_modules.networks.network import Network
from noisyderm.contracts import FeatureExtractor
from noisyderm.errors import InputError


@dataclass(frozen=True)
class FeatureSettings:
    """Which features of a frozen backbone are cached. ``NoisyClassifier`` documents each setting."""

    cached_views: int
    augmented_views: int
    held_out_layers: list[int] | None
    int8: bool

    def __post_init__(self) -> None:
        if not 0 <= self.augmented_views <= 1000:
            raise InputError(f"augmented_views must be in [0, 1000], not {self.augmented_views}")


def create_extractor(network: Network, device: torch.device, precision: str, allow_int8: bool) -> FeatureExtractor:
    """Wrap a frozen ``network``. It moves to ``device``, and is quantised, only when the first image is extracted."""
    use_int8 = allow_int8 and int8.is_supported(network, device, precision)

    @cache
    def prepare_network() -> Network:
        return int8.quantize_network(network) if use_int8 else network

    def extract_features(images: Tensor, view: int) -> Tensor:
        if network.pixel_mean.device != device:
            with torch.inference_mode(False):
                network.to(device)
        # All cores: other processes only wait for this one.
        with torch.no_grad(), hardware.create_autocast(device, precision), hardware.set_cpu_threads(cpu_count()):
            return prepare_network().extract_features(images.to(device, non_blocking=True), view).half().cpu()

    key_fields = {name: getattr(network.settings, name) for name in ("backbone", "layers", "pooling")}
    key_fields |= {"weights": network.compute_fingerprint(), "precision": "int8" if use_int8 else precision}
    batch_size = hardware.get_inference_batch_size(device, network.settings.image_size)
    return FeatureExtractor(extract_features, key_fields, device, batch_size)
