"""A task holds all that differs between single-label and multi-label classification on the model's side."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from losses import BCELoss, LossCall
from losses.calling import HELD_OUT_KEYS, find_loss_calls
from noisyderm.errors import InputError
from noisyderm.labels import MultiLabelEncoder, SingleLabelEncoder
from noisyderm.statistics import metrics
from noisyderm.statistics.activations import Activation, Sigmoid, Softmax
from noisyderm.statistics.metrics import Scores


class Task(ABC):
    name: str
    headline: tuple[str, ...]  # the first is monitored by default
    per_class: str
    activation: Activation
    encoder: SingleLabelEncoder | MultiLabelEncoder
    create_default_loss: type[nn.Module]

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes

    @abstractmethod
    def check_loss(self, loss: LossCall) -> None: ...

    @abstractmethod
    def encode_hard_targets(self, target: Tensor) -> Tensor: ...

    @abstractmethod
    def score_training(self, logits: Tensor, given: Tensor, original: Tensor, corrected: Tensor | None) -> Scores:
        """Compute one epoch's training metrics. ``corrected`` holds the loss's targets, if it reports them."""

    def check_single_label(self, feature: str) -> None:
        if not self.activation.is_exclusive:
            raise InputError(f"{feature} requires one class an image, but multi_label is true")

    def balance_probabilities(self, probabilities: Tensor, class_prior: Tensor) -> Tensor:
        """Reweight ``probabilities`` as if all classes were equally common; the argmax is the balanced rule."""
        self.check_single_label("balanced")
        weighted = probabilities / class_prior
        return weighted / weighted.sum(1, keepdim=True)

    def encode_soft_targets(self, target: Tensor) -> Tensor:
        """Return a row of numbers in [0, 1] for each target."""
        return (target.clamp_min(0) if target.dim() == 2 else functional.one_hot(target, len(self.classes))).float()

    def count_classes(self, labels: Tensor) -> Tensor:
        return labels.sum(0) if labels.dim() == 2 else torch.bincount(labels, minlength=len(self.classes))

    def compute_initial_bias(self, counts: Tensor, size: int, loss: LossCall) -> Tensor:
        """Compute the logits of the class frequencies, which would take many steps to learn.

        These are for sigmoids, above a loss's margin. From a lower start, the most common class overshoots for every
        image, into the range where Hill and SPLC treat its negatives as missing labels, and stays there.
        """
        sigmoid_losses = [call.function for call in find_loss_calls(loss) if call.activation == "sigmoid"]
        margin = getattr(sigmoid_losses[0], "margin", 0.0) if sigmoid_losses else 0.0
        return ((counts + 1) / (size + 2)).logit() + margin

    def score_logits(self, logits: Tensor, target: Tensor, class_prior: Tensor) -> Scores:
        """Return the scores of ``metrics.compute_scores`` and the loss, in the form in which they are stored."""
        target = self.encode_hard_targets(target)
        probabilities = self.activation.compute_probabilities(logits).float().numpy()
        scores = metrics.compute_scores(probabilities, target.numpy(), class_prior.numpy())
        scores = metrics.encode_scores(scores, self.classes)
        if "balanced_rule" in scores:
            scores["balanced_rule"]["class_prior"] = class_prior.tolist()
        # Pooled scores are always stored and logged: as 0 if the split has no positive.
        pooled = {name: value or 0.0 for name, value in scores.items() if name.endswith("_micro")}
        return scores | pooled | {"loss": self.activation.compute_losses(logits, target).mean().item()}

    def mark_untested_classes(self, scores: Scores) -> Scores:
        """List the classes without images, so that a mean over the others is not read as a mean over all classes."""
        untested = [name for name, value in scores[self.per_class].items() if value is None]
        if untested and "balanced_rule" in scores:
            balanced_rule = scores["balanced_rule"] | {"balanced_accuracy": None}
            scores = scores | {"balanced_accuracy": None, "auroc_macro": None, "balanced_rule": balanced_rule}
        return scores | {"untested_classes": untested} if untested else scores

    def flatten_scores(self, scores: Scores, split: str) -> dict[str, float | None]:
        """Return the logged scores by their keys, such as ``val/loss``."""
        overall = {f"{split}/{name}": scores.get(name) for name in (*self.headline, "loss")}
        per_class = scores.get(self.per_class, {})
        return overall | {f"{split}/{self.per_class}/{name}": per_class.get(name) for name in self.classes}


class SingleLabel(Task):
    """One class an image. Targets are class indices."""

    name = "single_label"
    headline = ("accuracy", "balanced_accuracy", "auroc_macro", "auroc_micro")
    per_class = "recall"
    activation = Softmax()
    encoder = SingleLabelEncoder()
    create_default_loss = nn.CrossEntropyLoss

    def check_loss(self, loss: LossCall) -> None:
        if any(isinstance(call.function, nn.BCEWithLogitsLoss) for call in find_loss_calls(loss)):
            raise InputError("model.loss is BCEWithLogitsLoss, which accepts no class indices; use losses.BCELoss")

    def encode_hard_targets(self, target: Tensor) -> Tensor:
        return target.argmax(1) if target.dim() == 2 else target

    def compute_initial_bias(self, counts: Tensor, size: int, loss: LossCall) -> Tensor:
        if any(call.activation == "sigmoid" for call in find_loss_calls(loss)):
            return super().compute_initial_bias(counts, size, loss)
        return ((counts + 1) / (counts + 1).sum()).log()

    def score_training(self, logits: Tensor, given: Tensor, original: Tensor, corrected: Tensor | None) -> Scores:
        predicted = logits.argmax(1)
        values = {"accuracy": (predicted == given).float().mean()}
        if (flipped := given != original).any():
            values["memorised"] = (predicted == given)[flipped].float().mean()
            values["recovered"] = (predicted == original)[flipped].float().mean()
        if corrected is not None:
            values["corrected"] = ((corrected - self.encode_soft_targets(given)).abs() > 0.5).any(1).float().mean()
        return values


class MultiLabel(Task):
    """Any number of classes an image, with one sigmoid a class. Targets are rows of 0 and 1."""

    name = "multi_label"
    headline = ("mean_average_precision", "f1_macro", "f1_micro", "auroc_macro", "auroc_micro")
    per_class = "average_precision"
    activation = Sigmoid()
    encoder = MultiLabelEncoder()
    create_default_loss = BCELoss

    def check_loss(self, loss: LossCall) -> None:
        for call in find_loss_calls(loss):
            if call.activation == "softmax":
                raise InputError(
                    f"{call.name} takes a softmax over the classes, but multi_label is true."
                    " Choose losses.HillLoss, losses.SPLC, losses.AsymmetricLoss or losses.BCELoss"
                )
        if loss.needs(*HELD_OUT_KEYS):
            raise InputError(f"{loss.name} declares held_out or likelihood, which are for one class an image")

    def encode_hard_targets(self, target: Tensor) -> Tensor:
        return self.encode_soft_targets(target) > 0.5

    def score_training(self, logits: Tensor, given: Tensor, original: Tensor, corrected: Tensor | None) -> Scores:
        values = {}
        missing = original.bool() & ~given.bool()
        if missing.any():
            values["missing"] = missing.sum()
            values["recovered"] = (logits[missing] > 0).float().mean()
        if corrected is not None:
            restored = (corrected > 0.5) & ~given.bool()
            values["restored"] = restored.sum()
            if missing.any():
                values["restored_truly_missing"] = (restored & missing).sum()
        return values


def create_task(classes: Sequence[str], multi_label: bool) -> Task:
    return MultiLabel(classes) if multi_label else SingleLabel(classes)


TASKS: dict[str, type[Task]] = {task.name: task for task in (SingleLabel, MultiLabel)}
