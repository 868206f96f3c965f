"""The noise estimator as a function of arrays."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import losses
from lightning_modules.callbacks.mixup import Mixup
from lightning_modules.networks.backbones import HeadSettings, NetworkSettings
from lightning_modules.noise_estimation import NetworkEnsemble
from lightning_modules.tasks import create_task
from noisyderm.estimation.cross_validation import estimate_label_noise
from noisyderm.estimation.ensembles import HeadEnsemble, compute_cross_entropy
from noisyderm.estimation.observed_labels import ObservedLabels
from noisyderm.estimation.transition_matrix import Candidates, fit_transition_matrix
from studies.runs.results.formatting import format_noise_estimate

SYMMETRIC = torch.full((3, 3), 0.15) + 0.55 * torch.eye(3)


PAIRS = torch.tensor([[0.7, 0.3, 0], [0.3, 0.7, 0], [0, 0.1, 0.9]])


def build_labels(given, fold_indices, class_count, **fields):
    defaults = {"verified": torch.zeros(len(given), dtype=torch.bool), "ratings": torch.empty(0, 3, dtype=torch.long)}
    folds = {"group": torch.arange(len(given)), "fold_indices": torch.tensor(fold_indices)}
    return ObservedLabels(given, **defaults | fields, **folds, class_count=class_count)


def estimate_noise(features, *arguments, **fields):
    return estimate_label_noise(features, build_labels(*arguments, **fields))


def sample_labels(probabilities):
    return torch.multinomial(probabilities, 1)[:, 0]


@given(st.integers(0, 2**32))
def test_held_out_loss_interpolates_forward_correction_and_soft_targets(seed):
    torch.manual_seed(seed)
    logits = torch.randn(5, 3, requires_grad=True)
    target = torch.randint(3, (5,))
    held_out = torch.rand(5, 3)
    likelihood = SYMMETRIC.T[target]

    def compute_gradient(value):
        return torch.autograd.grad(value, logits)[0]

    def compute_held_out_gradient(trust):
        return compute_gradient(losses.HeldOutLoss(trust)(logits, target, held_out, likelihood)[0])

    posterior = held_out * likelihood / (held_out * likelihood).sum(1, keepdim=True)
    midway = -2 * ((held_out * logits.softmax(1)).sqrt() * likelihood).sum(1).log().mean()
    torch.testing.assert_close(
        compute_held_out_gradient(0), compute_gradient(losses.ForwardCorrection(SYMMETRIC.tolist())(logits, target))
    )
    torch.testing.assert_close(compute_held_out_gradient(0.5), compute_gradient(midway))
    torch.testing.assert_close(
        compute_held_out_gradient(1), compute_gradient(torch.nn.functional.cross_entropy(logits, posterior))
    )


@pytest.mark.parametrize("matrix", [torch.eye(3), SYMMETRIC, PAIRS])
def test_transition_matrix_is_recovered_from_calibrated_probabilities(matrix):
    torch.manual_seed(0)
    logits = 4 * torch.randn(20_000, 3) + torch.tensor([3.0, 0, 0])
    labels = sample_labels(matrix[sample_labels(logits.softmax(1))])
    torch.testing.assert_close(
        fit_transition_matrix(Candidates.from_logits(logits, labels), 1).transition_matrix.float(),
        matrix,
        atol=0.03,
        rtol=0,
    )


def test_instance_dependent_noise_is_detected_and_its_rate_estimated():
    torch.manual_seed(0)
    logits = 3 * torch.randn(20_000, 3)
    true = sample_labels(logits.softmax(1))
    for dependence in (0.0, 0.2):
        labels = sample_labels(SYMMETRIC[true] * logits.softmax(1) ** dependence)
        fits = {
            candidate: fit_transition_matrix(Candidates.from_logits(logits, labels), 1, candidate)
            for candidate in (0.0, 0.2)
        }
        assert max(fits, key=lambda candidate: fits[candidate].log_likelihood) == dependence
        assert fits[dependence].error_probs.mean().item() == pytest.approx(
            (labels != true).float().mean().item(), abs=0.01
        )


def test_only_largest_confusions_are_printed_for_many_classes():
    torch.manual_seed(0)
    logits = torch.randn(12_000, 300) + 9 * torch.eye(300)[torch.arange(12_000) % 300]
    true = sample_labels(logits.softmax(1))
    labels = torch.where((true < 3) & (torch.rand(len(true)) < 0.5), true + 100, true)
    fit = fit_transition_matrix(Candidates.from_logits(logits, labels), 1)
    summary = {"noise_matrix": fit.transition_matrix, "noise_rate": 0.005, "noise_rate_interval": [0, 0.1]}
    lines = format_noise_estimate(summary, [f"c{number}" for number in range(300)]).splitlines()
    assert len(lines) < 20 and {line.split()[0] + line.split()[2] for line in lines[2:5]} == {
        "c0c100",
        "c1c101",
        "c2c102",
    }


@pytest.mark.parametrize("row_count", [600, 3000])
@pytest.mark.parametrize("matrix", [torch.eye(3), SYMMETRIC, PAIRS])
def test_interval_contains_true_noise_rate(matrix, row_count):
    torch.manual_seed(0)
    true = torch.arange(row_count) % 3
    features = torch.randn(row_count, 16) + 3 * torch.eye(3, 16)[true]
    labels = sample_labels(matrix[true])
    estimate = estimate_noise(features[None, :, None], labels, np.arange(row_count) % 5, 3)
    true_rate = (labels != true).float().mean().item()
    assert estimate.noise_rate_interval[0] <= true_rate <= estimate.noise_rate_interval[1] < true_rate + 0.12
    assert estimate.noise_rate == pytest.approx(true_rate, abs=0.05)


@pytest.mark.parametrize("use_full_networks", [False, True])
def test_fold_model_excludes_held_out_labels(use_full_networks):
    torch.manual_seed(0)
    fold_indices = np.arange(60) % 3
    labels = torch.randint(2, (60,))
    images = torch.rand(60, 3, 32, 32)
    settings = NetworkSettings((32, 32), "test_resnet", False, None, ["mean"], 0, 1, HeadSettings(2))
    observed = build_labels(labels, fold_indices, 2)  # sets the initial bias, which is the same in both fits

    def compute_outputs(labels):
        torch.manual_seed(1)
        if use_full_networks:
            ensemble = NetworkEnsemble(settings, lambda rows, seeds: images[rows], "32-true", observed)
            return ensemble.fit(compute_cross_entropy, labels, 2).extract_features(60)
        ensemble = HeadEnsemble(images[None, :, :1, 0], observed)
        logits = ensemble.fit(compute_cross_entropy, labels, 2).predict_out_of_fold()
        return [logits[fold_indices == fold] for fold in range(3)]

    before = compute_outputs(labels)
    after = compute_outputs(torch.where(torch.tensor(fold_indices == 0), 1 - labels, labels))
    assert [first.equal(second) for first, second in zip(before, after, strict=True)] == [True, False, False]


@pytest.mark.parametrize("seed", range(3))
def test_hard_rare_class_is_not_counted_as_noise(seed):
    torch.manual_seed(seed)
    labels = (torch.arange(1000) % 10 == 0).long()
    features = torch.randn(1000, 64) + labels[:, None] * torch.eye(64)[0]
    estimate = estimate_noise(features[None, :, None], labels, np.arange(1000) // 10 % 5, 2)
    assert estimate.noise_rate_interval[0] == 0 and (estimate.error_probs[labels == 1] > 0.5).mean() < 0.2


def test_noise_rate_includes_unscored_labels():
    torch.manual_seed(0)
    true = torch.cat([torch.arange(600) % 3, 3 + torch.arange(200) // 2])
    labels = torch.cat([sample_labels(SYMMETRIC[true[:600]]), true[600:]])
    features = torch.randn(800, 16) + 4 * torch.randn(103, 16)[true]
    estimate = estimate_noise(features[None, :, None], labels, np.arange(800) % 5, 103)
    assert estimate.noise_rate == pytest.approx((labels != true).float().mean().item(), abs=0.03)
    assert estimate.summarize()["unjudged_labels"] == 200 and np.array_equal(
        estimate.transition_matrix[3:], np.eye(103)[3:]
    )


def test_mixup_of_correct_labels_yields_mixed_targets():
    torch.manual_seed(0)
    labels = torch.arange(6) % 3
    trainer = SimpleNamespace(world_size=1, global_rank=0)
    batch = {
        "inputs": torch.rand(6, 4),
        "target": labels,
        "held_out": torch.rand(6, 3),
        "likelihood": torch.eye(3)[labels],
    }
    Mixup(1.0, create_task("abc", False)).on_train_batch_start(trainer, SimpleNamespace(device="cpu"), batch, 0)
    _, targets = losses.HeldOutLoss()(torch.randn(6, 3), batch["target"], batch["held_out"], batch["likelihood"])
    torch.testing.assert_close(targets, batch["target"])


def create_clusters(row_count, classes=3, separation=2.0):
    torch.manual_seed(0)
    true = torch.arange(row_count) % classes
    return (
        (torch.randn(row_count, 16) + separation * torch.eye(classes, 16)[true])[None, :, None],
        true,
        np.arange(row_count) % 5,
    )


@pytest.mark.parametrize(("separation", "verdict"), [(0.0, "no relation"), (0.6, "too weak"), (3.0, "can judge")])
def test_verdict_follows_class_separation(separation, verdict):
    features, true, fold_indices = create_clusters(600, 2, separation)
    estimate = estimate_noise(features, true, fold_indices, 2)
    assert estimate.verdict == verdict and ("noise_rate" in estimate.summarize()) == (verdict == "can judge")
    assert estimate.noise_rate_interval[0] == 0


def test_annotator_matrices_are_recovered_and_consensus_beats_majority():
    features, true, fold_indices = create_clusters(3000)
    matrices = [0.97 * torch.eye(3) + 0.01, PAIRS, torch.full((3, 3), 1 / 3)]
    annotations = torch.stack([sample_labels(matrix[true]) for matrix in matrices], 1)
    majority = torch.where(annotations[:, 0] == annotations[:, 1], annotations[:, 0], annotations[:, 2])
    ratings = torch.column_stack([torch.cartesian_prod(torch.arange(3000), torch.arange(3)), annotations.flatten()])
    estimate = estimate_noise(features, majority, fold_indices, 3, ratings=ratings)
    np.testing.assert_allclose(estimate.annotator_matrices, torch.stack(matrices), atol=0.06)
    assert (estimate.posterior.argmax(1) == true.numpy()).mean() > 0.96 > 0.9 > (majority == true).float().mean()


@pytest.mark.parametrize("include_ratings", [False, True])
@pytest.mark.parametrize("miss_rate", [0.0, 0.3])
def test_fully_verified_class_is_suspected_only_among_other_labels(miss_rate, include_ratings):
    features, true, fold_indices = create_clusters(3000, separation=3.0)
    given = torch.where((true == 0) & (torch.rand(3000) < miss_rate), 1, true)
    verified = given == 0
    rated = torch.nonzero(given > 0)[:, 0]
    extra = {"ratings": torch.column_stack([rated, 0 * rated, given[rated]])} if include_ratings else {}
    estimate = estimate_noise(features, given, fold_indices, 3, verified=verified, **extra)
    assert not estimate.error_probs[verified].any() and (estimate.posterior[verified, 0] == 1).all()
    assert estimate.transition_matrix[0, 1] == pytest.approx(miss_rate, abs=0.05)
    assert ((estimate.error_probs > 0.5) != (given != true).numpy()).mean() < 0.02


def test_verified_labels_correct_instance_dependent_noise():
    features, true, fold_indices = create_clusters(3000)
    given = torch.where((true == 0) & (features[0, :, 0, 5] > -0.3) & (torch.rand(3000) < 0.8), 1, true)
    verified = torch.rand(3000) < 0.1
    unverified = estimate_noise(features, given, fold_indices, 3)
    with_verified = estimate_noise(features, torch.where(verified, true, given), fold_indices, 3, verified=verified)
    accuracies = [(estimate.pred_probs.argmax(1) == true.numpy()).mean() for estimate in (unverified, with_verified)]
    assert accuracies[1] > accuracies[0] + 0.04


def test_review_does_not_make_unrelated_labels_scorable():
    features, given, fold_indices = create_clusters(1000, 2, 0.0)
    previous = torch.where(torch.arange(1000) < 30, 1 - given, given)
    rows = torch.arange(1000)
    ratings = torch.column_stack([rows, 0 * rows, previous])
    estimate = estimate_noise(features, given, fold_indices, 2, verified=rows < 100, ratings=ratings)
    assert estimate.verdict == "no relation" and np.array_equal(estimate.posterior.argmax(1), given)
