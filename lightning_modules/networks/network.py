"""A timm backbone and a head, from pixels to logits."""

import hashlib
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_modules.networks.backbones import NO_CLASS_TOKEN, NetworkSettings, Pooling, create_backbone
from noisyderm.errors import InputError

FLIPS: tuple[tuple[int, ...], ...] = ((), (2, 3), (3,), (2,))  # the axes that each view flips
_ZOOM_MARGIN = 0.1  # views 4 to 7 are those flips of the central 80% of the width and height
_MAX_FLOAT_PIXEL = 8  # above this, float images are on the scale of 0 to 255
_GPU_CHECK_INTERVAL = 64  # batches between range checks, each of which waits for the GPU


def _zoom_images(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    top, left = (round(_ZOOM_MARGIN * side) for side in (height, width))
    centre = images[:, :, top : height - top, left : width - left]
    return nn.functional.interpolate(centre, (height, width), mode="bilinear")


def _pool_features(patches: Tensor, tokens: Tensor | None, pooling: Pooling) -> Tensor:
    if pooling == "token":
        if tokens is None:
            raise InputError(NO_CLASS_TOKEN.format("This backbone"))
        return tokens[:, 0].float()
    if pooling == "max":  # keeps what fills only a patch or two
        return patches.amax((2, 3)).float()
    if pooling == "centre":  # where a dermatoscope puts the lesion
        top, left = (side // 4 for side in patches.shape[2:])
        patches = patches[:, :, top : patches.shape[2] - top, left : patches.shape[3] - left]
    return patches.mean((2, 3), dtype=torch.float32)


class Network(nn.Module):
    """A backbone and a head. It takes images, uint8 or in [0, 1], or the result of ``extract_features``."""

    pixel_mean: Tensor
    pixel_std: Tensor
    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, settings: NetworkSettings, backbone: Any = None) -> None:
        super().__init__()
        backbone = create_backbone(settings) if backbone is None else backbone
        self.settings = settings
        self.backbone = backbone.eval().to(memory_format=torch.channels_last)
        self._float_batch_count = 0
        self.register_buffer("pixel_mean", torch.tensor(backbone.pretrained_cfg["mean"]).view(1, 3, 1, 1))
        self.register_buffer("pixel_std", torch.tensor(backbone.pretrained_cfg["std"]).view(1, 3, 1, 1))
        try:
            with torch.no_grad():
                width = self.extract_features(torch.zeros(1, 3, *settings.image_size, dtype=torch.uint8)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"{settings.backbone} cannot take images of {settings.image_size}: {error}") from error
        self.register_buffer("feature_mean", torch.zeros(width))
        self.register_buffer("feature_scale", torch.ones(width))
        head = settings.head
        self.hidden = nn.Sequential()
        if head.hidden:
            activation = [nn.BatchNorm1d(head.hidden), nn.ReLU()] if head.hidden_norm else [nn.GELU()]
            self.hidden.extend([nn.Linear(width, head.hidden), *activation])
        self.dropout = nn.Dropout(head.dropout)
        self.output = nn.Linear(head.hidden or width, head.class_count)
        self.train()

    def twin(self) -> Self:
        """Create a network with the same settings and its own initial weights."""
        return type(self)(self.settings)

    def get_trained_state(self) -> dict[str, Tensor]:
        return self.state_dict()

    def compute_fingerprint(self) -> str | None:
        """Return a digest of the backbone's weights if they are frozen."""
        return None

    @torch.no_grad()
    def start_head(self, bias: Tensor, features: Tensor | None) -> None:
        """Initialise the head to predict ``bias`` for every image, and to standardise frozen ``features``."""
        self.output.weight.mul_(0.01)
        self.output.bias.copy_(bias)
        if features is not None:
            std, mean = torch.std_mean(features.float(), 0)
            self.feature_mean.copy_(mean)
            self.feature_scale.copy_(1 / (std + 0.01 * std.mean()))

    @torch.compiler.disable
    def _check_pixel_range(self, images: Tensor) -> None:
        """Reject floats from 0 to 255, which arithmetic on a uint8 batch gives, and which would not be scaled."""
        is_due = not images.is_cuda or self._float_batch_count % _GPU_CHECK_INTERVAL == 0
        self._float_batch_count += 1
        if is_due and not torch.compiler.is_exporting() and images.amax() > _MAX_FLOAT_PIXEL:
            raise InputError(
                f"The network got {images.dtype} images with values up to {images.amax():.0f}; expected uint8, or"
                ' floats in [0, 1]. Divide batch["inputs"] by 255 before you compute with it'
            )

    def extract_features(self, images: Tensor, view: int = 0) -> Tensor:
        """Return the backbone's features of one view of ``images``."""
        if images.dtype != torch.uint8:
            self._check_pixel_range(images)
        is_zoomed, flip = divmod(view, len(FLIPS))
        images = images.flip(FLIPS[flip]) if flip else images
        images = images / 255 if images.dtype == torch.uint8 else images
        images = _zoom_images(images) if is_zoomed else images
        images = (images - self.pixel_mean) / self.pixel_std
        if self.settings.layers is None:
            return self.backbone(images)
        has_tokens = getattr(self.backbone, "num_prefix_tokens", 0) > 0
        options = {"norm": True, "intermediates_only": True} | ({"return_prefix_tokens": True} if has_tokens else {})
        outputs = self.backbone.forward_intermediates(images, indices=self.settings.layers, **options)
        pairs = outputs if has_tokens else [(patches, None) for patches in outputs]
        kinds = self.settings.pooling
        return torch.cat([_pool_features(patches, tokens, kind) for patches, tokens in pairs for kind in kinds], 1)

    @torch.compiler.disable  # it is tiny, and the compiler would want TF32 for its last layer
    def run_head(self, extracted: Tensor) -> tuple[Tensor, Tensor]:
        features = self.hidden((extracted - self.feature_mean) * self.feature_scale)
        with torch.autocast(features.device.type, enabled=False):  # half-precision logits would tie
            return self.output(self.dropout(features).float()), features

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of one view, and the last layer's input features."""
        return self.run_head(self.extract_features(inputs) if inputs.dim() == 4 else inputs)

    def predict(self, inputs: Tensor) -> Tensor:
        """Return the logits averaged over the test views. Cached features are shaped (batch, view, feature)."""
        view_indices = range(self.settings.test_views)
        views = [self.extract_features(inputs, view) if inputs.dim() == 4 else inputs[:, view] for view in view_indices]
        return torch.stack([self.run_head(view)[0] for view in views]).mean(0)


class FrozenNetwork(Network):
    """Only the head is trained. All that differs from fine-tuning follows from these methods."""

    def __init__(self, settings: NetworkSettings, backbone: Any = None) -> None:
        super().__init__(settings, backbone)
        self.backbone.requires_grad_(False)
        self._fingerprint: str | None = None
        self.register_load_state_dict_pre_hook(FrozenNetwork._reset_fingerprint)

    def _reset_fingerprint(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        if any(name.startswith(prefix + "backbone.") for name in state):
            self._fingerprint = None

    def twin(self) -> Self:
        return type(self)(self.settings, self.backbone)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            if child is not self.backbone:
                child.train(mode)
        return self

    def get_trained_state(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.state_dict().items() if not name.startswith("backbone.")}

    def compute_fingerprint(self) -> str:
        if self._fingerprint is None:
            digest = hashlib.sha256()
            for weights in self.backbone.state_dict().values():
                digest.update(weights.cpu().contiguous().numpy().data)
            self._fingerprint = digest.hexdigest()
        return self._fingerprint


def find_networks(module: nn.Module) -> dict[str, Network]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Network)}
