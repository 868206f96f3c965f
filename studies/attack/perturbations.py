"""Attacks on pixels in [0, 1], within an L∞ ball."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Model = Callable[[Tensor], Tensor]
Objective = Callable[[Tensor, Tensor], Tensor]

PGD_STEPS = 10
PGD_STEP_RATIO = 1 / 4  # of ε: the reference study's 2/255 for 8/255


def compute_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(logits, target, reduction="sum")


def compute_margin(logits: Tensor, target: Tensor) -> Tensor:
    """Sum the largest other logit minus the target's, which has a gradient even where the softmax is saturated."""
    max_other_logits = logits.scatter(1, target[:, None], -torch.inf).amax(1)
    return (max_other_logits - logits.gather(1, target[:, None]).squeeze(1)).sum()


OBJECTIVES = {"": compute_cross_entropy, "_margin": compute_margin}  # by the suffix of the attack's name


def apply_sign_step(images: Tensor, origin: Tensor, gradient: Tensor, step: float, epsilon: float) -> Tensor:
    """Take one signed step, within ``epsilon`` of ``origin`` and [0, 1]. FGSM is one step of ``epsilon``."""
    return (images + step * gradient.sign()).clamp(origin - epsilon, origin + epsilon).clamp(0, 1)


def compute_input_gradients(model: Model, images: Tensor, target: Tensor, *objectives: Objective) -> list[Tensor]:
    """Return the logits, followed by the gradient of each objective with respect to ``images``."""
    images = images.clone().requires_grad_()
    logits = model(images)
    gradients = [torch.autograd.grad(loss(logits, target), images, retain_graph=True)[0] for loss in objectives]
    return [logits.detach(), *gradients]


def run_pgd(
    model: Model, images: Tensor, target: Tensor, objective: Objective, gradient: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Run projected gradient ascent without a random start, from the ``gradient`` at ``images``.

    An image stops at its first misclassification. Returns the images, and which were never misclassified.
    """
    attacked = images.clone()
    is_robust = torch.ones_like(target, dtype=torch.bool)
    for _ in range(PGD_STEPS):
        if not is_robust.any():
            break
        stepped = apply_sign_step(attacked[is_robust], images[is_robust], gradient, PGD_STEP_RATIO * epsilon, epsilon)
        attacked[is_robust] = stepped
        logits = model(stepped.requires_grad_())
        is_correct = logits.argmax(1) == target[is_robust]
        if is_correct.any():
            gradient = torch.autograd.grad(objective(logits, target[is_robust]), stepped)[0][is_correct]
        is_robust[is_robust.clone()] = is_correct
    return attacked, is_robust
