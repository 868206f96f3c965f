"""DDP settings under which multiple ranks compute what one rank would."""

import inspect
from types import MethodType

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy, Strategy
from timm.layers import convert_sync_batchnorm
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_modules.networks.network import find_networks
from losses.calling import find_loss_calls

_BUFFER_OPTIONS = ("forward_sync_buffers", "broadcast_buffers")  # the second is its name before torch 2.13


class TimmSyncBatchNorm(LayerSync):
    """Converts with timm: torch's converter drops the activation inside ``BatchNormAct2d``, as in a DenseNet."""

    def apply(self, model: nn.Module) -> nn.Module:
        if any(isinstance(child, nn.SyncBatchNorm) for child in model.modules()):  # a second pass would drop them too
            return model
        return convert_sync_batchnorm(model).train(model.training)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # in evaluation, SyncBatchNorm is BatchNorm


def _wrap_on_current_stream(strategy: DDPStrategy, model: nn.Module) -> DistributedDataParallel:
    """Wrap ``model`` on the current stream. On Lightning 2.6's side stream, each gradient waits for the main one."""
    return DistributedDataParallel(model, strategy.determine_ddp_device_ids(), **strategy._ddp_kwargs)


def prepare_ddp(strategy: Strategy, module: nn.Module) -> None:
    """Adjust a DDP strategy. Call it after the losses are set up, and before DDP wraps ``module``."""
    if not isinstance(strategy, DDPStrategy):
        return
    if isinstance(strategy._layer_sync, TorchSyncBatchNorm):
        strategy._layer_sync = TimmSyncBatchNorm()
    if type(strategy) is DDPStrategy:
        strategy._setup_model = MethodType(_wrap_on_current_stream, strategy)  # type: ignore[method-assign]
    if not strategy._ddp_kwargs.keys() & _BUFFER_OPTIONS:  # or a loss's per-sample state is sent in each step
        parameters = inspect.signature(DistributedDataParallel).parameters
        strategy._ddp_kwargs[next(name for name in _BUFFER_OPTIONS if name in parameters)] = False
    if any(weights.requires_grad for call in find_loss_calls(module) for weights in call.parameters()):
        strategy._ddp_kwargs.setdefault("find_unused_parameters", True)  # as during a warm-up


class BroadcastBuffers(Callback):
    """Makes all ranks validate with rank 0's BatchNorm statistics, which are the ones saved."""

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.world_size > 1 and trainer.state.fn == "fit":
            for network in find_networks(module).values():
                trained = network.get_trained_state()
                for name, buffer in network.named_buffers():
                    if name in trained:
                        torch.distributed.broadcast(buffer, 0)
