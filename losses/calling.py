"""The calling convention of losses: a signature declares the arguments needed beyond ``(logits, target)``."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any

from torch import Tensor, nn

from losses.base import LossInputError, check_input

Loss = nn.Module | Callable
LossOutput = Tensor | tuple[Tensor, Tensor]

HELD_OUT_KEYS = ("held_out", "likelihood")  # computed by the out-of-fold estimator
CONTEXT_KEYS = ("epoch", "index", "features", "other_logits", *HELD_OUT_KEYS)

_HINTS = dict.fromkeys(HELD_OUT_KEYS, "; use a NoisyDataModule, or yield dicts with that key")
_HINTS["index"] = "; a custom DataLoader must yield (image, label, row)"
_TORCH_SOFTMAX = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)


class LossCall(nn.Module):
    """Call any loss with the part of the context that it declares.

    A loss that holds other losses in ``LossCall``s and takes ``**context`` receives the whole context, to forward.
    Returns the value, and the corrected targets or ``None``.

    Example:
        >>> call = LossCall(nn.CrossEntropyLoss())
        >>> call(torch.zeros(1, 2), torch.tensor([0]), epoch=3)  # -ln 0.5; this loss does not receive the epoch
        (tensor(0.6931), None)
    """

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.function = loss
        self.name: str = getattr(loss, "__name__", type(loss).__name__)
        parameters = signature(getattr(loss, "forward", loss)).parameters
        kinds = {name: parameter.kind for name, parameter in parameters.items()}
        named = [name for name in kinds if kinds[name] not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
        self.declared = [name for name in CONTEXT_KEYS if name in parameters]
        self.required = [name for name in named[2:] if parameters[name].default is Parameter.empty]
        for name in self.required:
            message = f"{self.name} takes {name!r}, but a loss may declare only {', '.join(CONTEXT_KEYS)}"
            check_input(name in CONTEXT_KEYS, message)
        self.forwards_context = Parameter.VAR_KEYWORD in kinds.values() and len(find_loss_calls(self)) > 1

    def needs(self, *names: str) -> bool:
        """Return whether the loss, or any nested in it, declares one of ``names``."""
        return any(name in call.declared for call in find_loss_calls(self) for name in names)

    @property
    def activation(self) -> str | None:
        """The activation that the loss applies, softmax or sigmoid, if it declares one or is a torch loss."""
        if isinstance(self.function, _TORCH_SOFTMAX) or self.function is nn.functional.cross_entropy:
            return "softmax"
        return getattr(self.function, "activation", None)

    def forward(self, logits: Tensor, target: Tensor, **context: Any) -> tuple[Tensor, Tensor | None]:
        if missing := [name for name in self.required if context.get(name) is None]:
            raise LossInputError(f"{self.name} requires the argument {missing[0]!r}{_HINTS.get(missing[0], '')}")
        if not self.forwards_context:
            context = {name: context[name] for name in self.declared if name in context}
        output = self.function(logits, target, **context)
        return output if isinstance(output, tuple) else (output, None)


def find_loss_calls(module: nn.Module) -> list[LossCall]:
    return [submodule for submodule in module.modules() if isinstance(submodule, LossCall)]


def pack_output(value: Tensor, corrected: Tensor | None) -> LossOutput:
    """Build the return value of a wrapping loss, which forwards any corrected targets."""
    return value if corrected is None else (value, corrected)


def transform_other_logits(transform: Callable[[Tensor], Tensor], context: dict[str, Any]) -> dict[str, Any]:
    """Apply a wrapping loss's ``transform`` of the logits to the second view's logits too."""
    if context.get("other_logits") is None:
        return context
    return {**context, "other_logits": transform(context["other_logits"])}


def setup_loss(module: nn.Module, num_samples: int, num_classes: int, num_features: int | None = None) -> None:
    """Call ``setup`` on every loss in ``module``, with ``num_features`` if its signature declares that."""
    for call in find_loss_calls(module):
        weight = getattr(call.function, "weight", None)
        if isinstance(call.function, nn.CrossEntropyLoss) and weight is not None and len(weight) != num_classes:
            raise LossInputError(f"{call.name} has {len(weight)} weights for {num_classes} classes")
        if setup := getattr(call.function, "setup", None):
            optional = {"num_features": num_features} if "num_features" in signature(setup).parameters else {}
            setup(num_samples, num_classes, **optional)


def describe_loss(loss: LossCall, epoch: int) -> dict[str, Any]:
    """Collect the results of ``diagnostics(epoch)`` from the loss and all nested losses."""
    diagnostics: dict[str, Any] = {}
    for call in find_loss_calls(loss):
        if hasattr(call.function, "diagnostics"):
            diagnostics |= call.function.diagnostics(epoch)
    return diagnostics
