"""A network's settings, the timm backbone built from them, and checks for those that it would misinterpret."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import timm
from torch import nn

from noisyderm.errors import InputError

Pooling = Literal["token", "mean", "centre", "max"]
NO_CLASS_TOKEN = "{} has no class token: take 'token' out of model.pooling"


@dataclass(frozen=True)
class HeadSettings:
    class_count: int
    hidden: int = 0
    hidden_norm: bool = False
    dropout: float = 0.0


@dataclass(frozen=True)
class NetworkSettings:  # ``NoisyClassifier`` documents each setting
    image_size: tuple[int, int]
    backbone: str
    pretrained: bool | str  # a string is the path of a weights file
    layers: list[int] | None
    pooling: Sequence[Pooling]
    drop_path: float
    test_views: int
    head: HeadSettings


def check_backbone_name(name: str) -> None:
    if ":" in name or not timm.is_model(name):  # with a prefix, timm would download a third party's definition
        raise InputError(f"timm has no model {name!r}; timm.list_models() lists them")


def _create_timm_model(settings: NetworkSettings) -> Any:
    name = settings.backbone
    options: dict[str, Any] = {"num_classes": 0, "pretrained": bool(settings.pretrained)}
    if settings.drop_path:
        options["drop_path_rate"] = settings.drop_path
    if isinstance(settings.pretrained, str):
        if not os.path.isfile(settings.pretrained):
            raise InputError(f"model.pretrained: there is no weights file {settings.pretrained}")
        options["pretrained_cfg_overlay"] = {"file": settings.pretrained, "custom_load": False}
    try:
        with suppress(TypeError):  # timm does not say which models take a size; convolutional ones do not
            return timm.create_model(name, img_size=tuple(settings.image_size), **options)
        return timm.create_model(name, **options)
    except TypeError as error:
        if "drop_path_rate" not in str(error):
            raise
        raise InputError(f"{name} has no stochastic depth, so drop_path must be 0, not {settings.drop_path}") from error
    except (RuntimeError, ValueError, AssertionError) as error:  # an unknown tag, or the weights of another model
        raise InputError(f"Could not build {name}: {str(error)[:300]}") from error
    except OSError as error:
        hint = "Without a network, give a local copy: --model.pretrained model.safetensors"
        raise InputError(f"Could not get the pretrained weights of {name}: {error}\n{hint}") from error


def create_backbone(settings: NetworkSettings) -> Any:
    """Create the backbone, pruned after the deepest of ``settings.layers``: DDP would wait for those gradients."""
    check_backbone_name(settings.backbone)
    backbone = _create_timm_model(settings)
    if settings.layers is None:
        return backbone
    hint = "--model.layers null takes the backbone's own output"
    if not hasattr(backbone, "prune_intermediate_layers"):
        raise InputError(f"{settings.backbone} does not expose its inner layers; {hint}")
    try:
        backbone.prune_intermediate_layers(settings.layers, prune_head=True)
    except (AssertionError, IndexError, ValueError) as error:
        raise InputError(f"{settings.backbone} lacks some of the layers {settings.layers}: {error}. {hint}") from error
    return backbone


def check_layers(backbone: nn.Module, layers: list[int] | None, settings: NetworkSettings) -> None:
    """Reject indices that pruning would shift, and a register token that would be pooled as the class token."""
    if layers and min(layers) < 0 and -1 not in layers:
        raise InputError(f"Count the layers {layers} from the first block, which is 0: of 12 blocks, -2 is 10")
    has_class_token = any(name.endswith("cls_token") for name, _ in backbone.named_parameters())
    if layers and "token" in settings.pooling and not has_class_token:
        raise InputError(NO_CLASS_TOKEN.format(settings.backbone))


def check_patch_size(backbone: nn.Module, settings: NetworkSettings) -> None:
    """Reject an image size that is no multiple of the patch size."""
    embedding = getattr(backbone, "patch_embed", None)
    if not isinstance(embedding, timm.layers.PatchEmbed) or embedding.dynamic_img_pad:
        return
    height, width = settings.image_size
    patch = embedding.patch_size
    if height % patch[0] or width % patch[1]:
        nearest = [max(1, round(side / step)) * step for side, step in zip((height, width), patch, strict=True)]
        raise InputError(
            f"{settings.backbone} cuts images into patches of {patch[0]}×{patch[1]}, and would ignore the"
            f" edge of {height}×{width}; give --data.image_size '{nearest}'"
        )
