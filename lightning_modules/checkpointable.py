"""Saving a classifier so that loading it imports nothing."""

import inspect
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_modules import checkpoints
from lightning_modules.checkpoints import FORMAT_VERSION, Checkpoint, CheckpointMetadata, FrozenBackbone
from lightning_modules.networks.network import Network
from losses.calling import LossCall
from noisyderm.errors import InputError
from noisyderm.provenance import Provenance

# The constructor arguments that inference needs.
_NETWORK_ARGUMENTS = ("backbone", "frozen", "layers", "pooling", "hidden", "hidden_norm", "test_views")
ARCHITECTURE = ("classes", "image_size", *_NETWORK_ARGUMENTS, "multi_label")

_MISSING_BACKBONE_HINT = (
    "This checkpoint omits its frozen backbone. Open it in its finished run's directory, where"
    " `export --out model.ckpt` also writes a self-contained copy"
)
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_INFERENCE_HOOKS = ("forward", "predict_step", "validation_step", "test_step", *_TRANSFER_HOOKS)


def _is_plain_data(value: Any) -> bool:
    """Return whether ``value`` consists of built-in types and names no class."""
    if type(value) is dict:
        return "class_path" not in value and _is_plain_data(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    return value is None or type(value) in (bool, int, float, str)


def _is_builtin_class(cls: type) -> bool:
    return cls.__module__.startswith("lightning_modules.")


def get_class_path(cls: type) -> str:
    return f"{'lightning_modules' if _is_builtin_class(cls) else cls.__module__}.{cls.__qualname__}"


def _list_class_tree(cls: type[Any]) -> list[type]:
    return [cls, *(member for subclass in cls.__subclasses__() for member in _list_class_tree(subclass))]


def get_user_arguments(cls: type) -> list[str]:
    """Return the constructor parameters that the user's subclasses declare."""
    bases = [base for base in cls.__mro__ if issubclass(base, CheckpointableModule) and not _is_builtin_class(base)]
    return [name for base in bases if "__init__" in vars(base) for name in inspect.signature(base).parameters]


class CheckpointableModule(LightningModule):
    """The checkpoint hooks of ``NoisyClassifier``.

    A checkpoint names the class that its predictions need. That is a built-in class unless a user's subclass has
    changed how it predicts; such a class is never imported because a checkpoint names it.
    """

    network: Network

    def __init__(self, architecture: dict[str, Any]) -> None:
        super().__init__()
        self.architecture = architecture
        self.provenance = Provenance()  # of the data that it was trained on
        self.is_trained = False
        self.has_modified_network = False
        self.has_initial_weights = True  # the weights that the backbone had before it saw any label
        self.register_load_state_dict_post_hook(CheckpointableModule._record_loaded_head)

    def record_network_structure(self) -> None:
        self._initial_structure = repr(self.network)

    def detect_network_change(self) -> None:
        """Record whether a subclass has replaced layers since construction. Call it before DDP converts any."""
        if not self.is_trained:
            self.has_modified_network = repr(self.network) != self._initial_structure

    def _record_loaded_head(self, keys: Any) -> None:
        if "network.output.weight" not in keys.missing_keys:
            self.detect_network_change()
            self.is_trained = True

    def _get_builtin_base(self) -> type:
        return next(filter(_is_builtin_class, type(self).__mro__))

    def has_user_override(self, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(self._get_builtin_base(), name) for name in names)

    def check_no_transfer_hooks(self) -> None:
        """Reject overridden transfer hooks where the module is called without a Trainer, which alone runs them."""
        if self.has_user_override(*_TRANSFER_HOOKS):
            name = type(self).__name__
            raise InputError(f"{name} changes its batches in a transfer hook; do that in forward or training_step")

    def _replace_loss_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Replace the loss's tensors in ``state`` with this module's, so that inference works with any loss."""
        prefixes = tuple(f"{prefix}." for prefix, module in self.named_modules() if isinstance(module, LossCall))
        loss_state = {name: value for name, value in self.state_dict().items() if name.startswith(prefixes)}
        return loss_state | {name: value for name, value in state.items() if not name.startswith(prefixes)}

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        is_custom = self.has_user_override(*_INFERENCE_HOOKS) or self.has_modified_network
        class_path = get_class_path(type(self) if is_custom else self._get_builtin_base())
        checkpoint |= CheckpointMetadata(format_version=FORMAT_VERSION, predicts_as=class_path).dump_keys()
        if fingerprint := self.network.compute_fingerprint():
            backbone = FrozenBackbone(pretrained=self.network.settings.pretrained, fingerprint=fingerprint)
            checkpoint |= CheckpointMetadata(frozen_backbone=backbone).dump_keys()
        # A subclass's save_hyperparameters() may have included the loss, which only a pickle could hold.
        plain = {name: value for name, value in self.hparams.items() if _is_plain_data(value)}
        checkpoint["hyper_parameters"] = plain | self.architecture
        checkpoint |= {name: value for name, value in self.provenance if value is not None}

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.provenance = Provenance.model_validate(checkpoint)
        stored_classes = list(checkpoint["hyper_parameters"]["classes"])
        if stored_classes != (classes := list(self.architecture["classes"])):
            raise InputError(f"The checkpoint's classes are {stored_classes}, but the model's are {classes}")
        backbone = checkpoints.get_metadata(checkpoint).frozen_backbone
        if backbone and not checkpoints.has_backbone(checkpoint):
            if backbone.fingerprint != self.network.compute_fingerprint():
                raise InputError(f"The pretrained weights are not the ones used in training. {_MISSING_BACKBONE_HINT}")
            checkpoint["state_dict"].update(checkpoints.get_frozen_state(self))
        if self._trainer is not None and self.trainer.state.fn != "fit":
            checkpoint["state_dict"] = self._replace_loss_state(checkpoint["state_dict"])

    def load_weights(self, state: dict[str, Tensor]) -> None:
        """Load the tensors that prediction needs from ``state``, and ignore those that only training used."""
        state = self._replace_loss_state(state)
        expected_keys = self.state_dict().keys()
        if missing_keys := expected_keys - state.keys():
            raise InputError(f"The checkpoint is not one of {type(self).__name__}: it lacks {min(missing_keys)}")
        self.load_state_dict({name: state[name] for name in expected_keys})

    @classmethod
    def _find_predicting_class(cls, class_path: str) -> type[Self]:
        if not _is_builtin_class(cls):  # the user has imported it
            return cls
        for member in _list_class_tree(cls):
            if _is_builtin_class(member) and get_class_path(member) == class_path:
                return member
        raise InputError(
            f"The checkpoint predicts as {class_path}, which is not imported automatically. If you trust the run, add"
            " --config RUN/config.yaml; in Python, call that class's load_from_checkpoint"
        )

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, **arguments: Any) -> Self:
        """Build the module without the loss and the optimiser, unless ``arguments`` has them."""
        metadata = checkpoints.get_metadata(checkpoint)
        module_class = cls._find_predicting_class(metadata.predicts_as)
        stored = (metadata.config or {}).get("model", {}).get("init_args", {}) | checkpoint["hyper_parameters"]
        names = {*ARCHITECTURE, *get_user_arguments(module_class)}
        settings = {name: value for name, value in stored.items() if name in names and _is_plain_data(value)}
        omitted_backbone = None if checkpoints.has_backbone(checkpoint) else metadata.frozen_backbone
        settings["pretrained"] = omitted_backbone.pretrained if omitted_backbone else False
        try:
            module = module_class(**settings | arguments)
        except ValueError as error:
            if omitted_backbone is None:
                raise
            raise InputError(f"{str(error).splitlines()[0]}\n{_MISSING_BACKBONE_HINT}") from error
        module.has_initial_weights = "pretrained" in arguments or metadata.frozen_backbone is not None
        module.on_load_checkpoint(checkpoint)
        module.load_weights(checkpoint["state_dict"])
        return module

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = "cpu", weights_only: bool = True, **arguments: Any
    ) -> Self:
        """Load a module, always with ``weights_only``. Lightning's version imports the classes that the file names."""
        return cls.from_checkpoint(checkpoints.read_checkpoint(checkpoint_path), **arguments).to(map_location).eval()
