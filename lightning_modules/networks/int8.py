"""A frozen vision transformer whose matrix products are done in 8-bit integers, for CPUs without bf16."""

import copy

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from lightning_modules.networks.network import Network

_WEIGHT_LEVELS = 127
_INPUT_LEVELS = 63  # with 127, AVX2's 16-bit sums of two products would overflow
_ZERO_POINT = _INPUT_LEVELS + 1
_FLOAT_OUTPUT: tuple = (None, 1.0, 0, torch.float32, "none", [], "")  # oneDNN: no bias, rescaling or activation


def is_supported(network: Network, device: torch.device, precision: str) -> bool:
    is_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    in_float32 = device.type == "cpu" and not precision.endswith("-mixed")
    return is_x86 and in_float32 and isinstance(network.backbone, VisionTransformer)


class Int8Linear(nn.Module):
    """A linear layer with a quantisation scale for each token, so that outliers do not coarsen other tokens.

    Channels are centred, and their scale is balanced between input and weights (Xiao et al., arXiv:2211.10438), as
    measured on ``sample``. The class tokens stay in float32: they differ too little between images to be quantised.
    """

    def __init__(self, float_layer: nn.Linear, sample: Tensor, prefix_token_count: int) -> None:
        super().__init__()
        self.float_layer = float_layer
        self.prefix_token_count = prefix_token_count
        input_std, mean = torch.std_mean(sample.flatten(0, 1), 0)
        weight_rms = float_layer.weight.square().mean(0).sqrt() + 1e-3 * float_layer.weight.std()
        smoothing = ((input_std + 0.1 * input_std.mean()) / weight_rms).sqrt()
        self.factor = 1 / smoothing
        self.shift = -mean / smoothing
        self.bias = float_layer(mean)
        weight = float_layer.weight * smoothing
        self.scales = weight.abs().amax(1).clamp_min(1e-12) / _WEIGHT_LEVELS
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.packed = torch.ops.onednn.qlinear_prepack((weight / self.scales[:, None]).round().to(torch.int8), None)

    def forward(self, tokens: Tensor) -> Tensor:
        smoothed = torch.addcmul(self.shift, tokens, self.factor).flatten(0, 1)
        max_magnitudes = torch.maximum(smoothed.amax(1, keepdim=True), -smoothed.amin(1, keepdim=True))
        scale = max_magnitudes.clamp_min(1e-12) / _INPUT_LEVELS
        quantized = smoothed.div_(scale).add_(_ZERO_POINT + 0.5).to(torch.int8)  # a cast to uint8 is slower
        product = torch.ops.onednn.qlinear_pointwise(
            quantized.view(torch.uint8), 1.0, _ZERO_POINT, self.packed, self.scales, self.zero_points, *_FLOAT_OUTPUT
        )
        outputs = torch.addcmul(self.bias, product, scale, out=product).view(*tokens.shape[:2], -1)
        outputs[:, : self.prefix_token_count] = self.float_layer(tokens[:, : self.prefix_token_count])
        return outputs


def _draw_calibration_images(size: tuple[int, int]) -> Tensor:
    """Draw random colour fields, coarse to fine. With real images, cached features would depend on the data set."""
    generator = torch.Generator().manual_seed(0)

    def draw_field(side: int) -> Tensor:
        return functional.interpolate(torch.rand(1, 3, side, side, generator=generator), size, mode="bicubic")

    sides = (2, 3, 4, 6, 8, 12, 16, 24)
    images = [0.3 * draw_field(1) + 0.5 * draw_field(side) + 0.2 * draw_field(8 * side) for side in sides]
    return torch.cat(images).clamp(0, 1)


@torch.no_grad()
def quantize_network(network: Network) -> Network:
    """Return a copy of ``network`` with int8 linear layers; it shares the float weights."""
    quantized = copy.deepcopy(network, {id(weights): weights for weights in network.parameters()})
    blocks = quantized.backbone.blocks
    replacements: dict[nn.Linear, Int8Linear] = {}

    def calibrate_layer(layer: nn.Linear, inputs: tuple[Tensor]) -> None:
        hooks[layer].remove()
        replacements[layer] = Int8Linear(layer, inputs[0], quantized.backbone.num_prefix_tokens)

    layers = {name: layer for name, layer in blocks.named_modules() if isinstance(layer, nn.Linear)}
    hooks = {layer: layer.register_forward_pre_hook(calibrate_layer) for layer in layers.values()}
    quantized.extract_features(_draw_calibration_images(network.settings.image_size))
    for name, layer in layers.items():
        blocks.set_submodule(name, replacements[layer])
    return quantized
