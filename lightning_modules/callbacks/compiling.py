import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_modules.networks.network import find_networks

# On an H200 compiling saves 25 ms in each step of ViT-S. It costs 28 s once, and less from torch's cache.
_BREAK_EVEN_STEPS = 600


def _is_compilation_supported(device: torch.device) -> bool:
    """Check for a recent GPU and for the tools with which Triton builds a Python extension for each kernel."""
    has_tools = shutil.which(os.environ.get("CC", "gcc")) and Path(sysconfig.get_path("include"), "Python.h").exists()
    is_new_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(is_new_gpu and find_spec("triton") and has_tools)


class Compile(Callback):
    """Compiles the training steps; by default only where a backbone trains on CUDA for long enough."""

    def __init__(self, enabled: bool | None) -> None:
        self.enabled = enabled

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        is_supported = _is_compilation_supported(module.device)
        is_worthwhile = is_supported and trainer.estimated_stepping_batches >= _BREAK_EVEN_STEPS
        # CUDA graphs reuse their buffers, which accumulated or all-reduced gradients must outlive.
        use_cuda_graphs = trainer.world_size == 1 and trainer.accumulate_grad_batches == 1
        for network in find_networks(module).values():
            trains_backbone = any(weights.requires_grad for weights in network.backbone.parameters())
            if self.enabled or (self.enabled is None and is_worthwhile and trains_backbone):
                network.compile(mode="reduce-overhead" if use_cuda_graphs else None)
