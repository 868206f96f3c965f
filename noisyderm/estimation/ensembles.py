"""One model for each fold, all trained at once, each on the labels of the other folds."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from noisyderm.estimation.observed_labels import ObservedLabels
from noisyderm.io.progress import track_progress
from noisyderm.optimization import choose_batch_size, create_cosine_schedule

# From log-probabilities (fold, row, class), targets and the fraction of steps done, to losses (fold, row).
Objective = Callable[[Tensor, Tensor, float], Tensor]

_COMPONENT_COUNT = 512
_HIDDEN_SIZE = 256
_SAMPLE_SIZE = 4096
_CHUNK_SIZE = 1024
_WHITENING = 0.2  # 1 would give all components the same variance
_INPUT_NOISE = 1.2
_LEARNING_RATE = 3e-3


def split_indices(count: int, chunk_size: int) -> list[np.ndarray]:
    """Split the indices below ``count`` into consecutive chunks."""
    return np.split(np.arange(count), range(chunk_size, count, chunk_size))


def compute_cross_entropy(log_probs: Tensor, given: Tensor, progress: float) -> Tensor:
    """Return the cross-entropy as an ``Objective``; it is 0 where there is no label."""
    return -log_probs[:, torch.arange(len(given), device=given.device), given] * (given >= 0)


def compute_principal_components(read: Callable[[np.ndarray], Tensor], row_count: int, train_count: int) -> Tensor:
    """Project the features that ``read`` returns onto partly whitened axes, fitted to the first ``train_count`` rows.

    The result is shaped (row, view, component), and has a mean variance of 1.
    """
    sample = read(np.arange(0, train_count, 1 + train_count // _SAMPLE_SIZE))[:, 0].float()
    std, mean = torch.std_mean(sample, 0)
    scale = 1 / (std + 0.01 * std.mean() + 1e-12)
    sample = (sample - mean) * scale
    _, singular_values, axes = torch.svd_lowrank(sample, min(_COMPONENT_COUNT, *sample.shape), niter=1)
    axes = axes * (singular_values + 1e-3 * singular_values[0] + 1e-12) ** -_WHITENING
    axes = axes * scale[:, None] / (sample @ axes).std().clamp_min(1e-12)
    components = sample.new_empty(row_count, read(np.arange(1)).shape[1], axes.shape[1], dtype=torch.half)
    del sample
    for rows in split_indices(row_count, _CHUNK_SIZE):  # preallocated, since small results would fragment the heap
        components[rows] = ((read(rows).float() - mean) @ axes).half()
    return components


class FoldEnsemble(nn.Module):
    """``forward`` takes row indices and their augmentation seeds, and returns logits shaped (fold, row, class)."""

    max_batch_size = 256

    def __init__(self, labels: ObservedLabels) -> None:
        super().__init__()
        self.fold_indices = labels.fold_indices.numpy()
        self.fold_count = int(self.fold_indices.max()) + 1

    def fit(self, objective: Objective, targets: Tensor, epochs: int) -> Self:
        """Train all members. No member's loss includes a label of its own fold."""
        row_count = len(self.fold_indices)
        batch_size = min(row_count, choose_batch_size(row_count, self.max_batch_size))
        step_count = row_count // batch_size
        self.to(targets.device)
        optimizer = torch.optim.AdamW(self.parameters(), _LEARNING_RATE, weight_decay=0.05, fused=True)
        schedule = create_cosine_schedule(optimizer, 0.1, epochs * step_count)
        train_mask = torch.tensor(self.fold_indices != np.arange(self.fold_count)[:, None], device=targets.device)
        with track_progress("Cross-validation", epochs * step_count, "step") as progress:
            for epoch in range(epochs):
                order = torch.randperm(row_count)
                seeds = torch.randint(2**62, (row_count,))
                for step, rows in enumerate(order[: step_count * batch_size].view(step_count, batch_size)):
                    log_probs = self(rows.numpy(), seeds[rows].numpy()).log_softmax(2)
                    losses = objective(log_probs, targets[rows], (epoch + step / step_count) / epochs)
                    optimizer.zero_grad()
                    ((losses * train_mask[:, rows]).sum() / batch_size).backward()
                    optimizer.step()
                    schedule.step()
                    progress.update()
        return self.eval().requires_grad_(False)


class HeadEnsemble(FoldEnsemble):
    """Two-layer heads, computed as one batched product. Each starts by predicting the label frequencies.

    ``components`` are shaped (fold, row, view, component); if the first axis has size 1, all heads share them.
    """

    def __init__(self, components: Tensor, labels: ObservedLabels) -> None:
        super().__init__(labels)
        width = components.shape[3]
        self.components = components
        # Input noise prevents memorisation, which is easier with fewer images and with more components.
        self.noise_std = _INPUT_NOISE * (9000 / labels.train_count) ** 0.22 * (width / _COMPONENT_COUNT) ** 0.4
        hidden_weight = torch.empty(self.fold_count, width, _HIDDEN_SIZE).uniform_(-1, 1) / width**0.5
        self.hidden_weight = nn.Parameter(hidden_weight)
        self.hidden_bias = nn.Parameter(torch.zeros(self.fold_count, 1, _HIDDEN_SIZE))
        self.weight = nn.Parameter(torch.zeros(self.fold_count, _HIDDEN_SIZE, labels.class_count))
        self.bias = nn.Parameter(labels.compute_log_prior().repeat(self.fold_count, 1, 1))

    def _compute_logits(self, features: Tensor, heads: slice) -> Tensor:
        hidden = functional.gelu(features @ self.hidden_weight[heads] + self.hidden_bias[heads])
        return hidden @ self.weight[heads] + self.bias[heads]

    def forward(self, rows: np.ndarray, augmentation_seeds: np.ndarray) -> Tensor:
        features = self.components[:, rows, augmentation_seeds % self.components.shape[2]].float()
        return self._compute_logits(features + self.noise_std * torch.randn_like(features), slice(None))

    def predict_out_of_fold(self) -> Tensor:
        """Return each row's logits from its own fold's head, averaged over the views. Other rows go round-robin."""
        row_count = self.components.shape[1]
        logits = torch.empty(row_count, self.bias.shape[2])
        folds = np.concatenate([self.fold_indices, np.arange(row_count - len(self.fold_indices)) % self.fold_count])
        for fold, components in enumerate(self.components.expand(self.fold_count, -1, -1, -1)):
            for rows in torch.from_numpy(np.flatnonzero(folds == fold)).split(_CHUNK_SIZE):
                logits[rows] = self._compute_logits(components[rows].float(), slice(fold, fold + 1)).mean(1).cpu()
        return logits
