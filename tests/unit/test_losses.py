import doctest
import inspect
import json
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from jsonargparse import ArgumentParser
from timm.loss import AsymmetricLossMultiLabel
from torch import nn

import losses
from losses import LossCall, WeightedSum, noise_adaptive, setup_loss
from losses.base import LossInputError

TESTS = Path(__file__).parent.parent
REFERENCE = json.loads((TESTS / "fixtures/loss_values.json").read_text())  # each case names the code that computed it
LOGITS = torch.tensor(REFERENCE["logits"])
LABELS = torch.tensor(REFERENCE["labels"])


def build_focal(params):
    return losses.FocalLoss(params["gamma"], params.get("alpha"), params["detach"])


def create_sum_builder(first, second):
    return lambda params: WeightedSum([first(), second(params)], [params["alpha"], params["beta"]])


BUILDERS = {
    "focal": build_focal,
    "gce": lambda params: losses.GCELoss(**params),
    "fl_sr": lambda params: losses.SparseRegularization(
        build_focal(params),
        params["tau"],
        params["p"],
        params["lambda"],
        params["rho"],
        params["r"],
        params["normalize"],
    ),
    "splc": lambda params: losses.SPLC(params["tau"], params["change_epoch"], params["m"], params["gamma"]),
    "hill": lambda params: losses.HillLoss(params["lambda"], params["m"], params["gamma"]),
    "mae": lambda params: losses.MAELoss(),
    "rce": lambda params: losses.RCELoss(),
    "nce": lambda params: losses.NCELoss(),
    "nfl": lambda params: losses.NFLLoss(**params),
    "agce": lambda params: losses.AGCELoss(**params),
    "aul": lambda params: losses.AULLoss(**params),
    "ael": lambda params: losses.AELLoss(**params),
    "sce": create_sum_builder(nn.CrossEntropyLoss, lambda params: losses.RCELoss()),
    "nce_rce": create_sum_builder(losses.NCELoss, lambda params: losses.RCELoss()),
    "nce_mae": create_sum_builder(losses.NCELoss, lambda params: losses.MAELoss()),
    "nce_agce": create_sum_builder(losses.NCELoss, lambda params: losses.AGCELoss(params["a"], params["q"])),
    "anl_ce": create_sum_builder(losses.NCELoss, lambda params: losses.NNCELoss(params["p_min"])),
    "jal_ce": create_sum_builder(losses.NCELoss, lambda params: losses.AMSELoss(params["a"])),
    "elr": lambda params: losses.ELRLoss(params["lambda"], params["beta"]),
    "forward": lambda params: losses.ForwardCorrection(params["t"]),
}

SIMPLE_LOSSES = [losses.FocalLoss, losses.GCELoss, losses.SPLC, losses.HillLoss, losses.MAELoss, losses.RCELoss,
          losses.NCELoss, losses.NFLLoss, losses.NNCELoss, losses.AGCELoss, losses.AULLoss, losses.AELLoss,
          losses.AMSELoss, losses.BCELoss, losses.AsymmetricLoss, losses.ELRLoss, losses.NoiseAdaptiveLoss]  # fmt: skip


def prepare_loss(loss, sample_count=8):
    call = LossCall(loss)
    setup_loss(call, sample_count, 7)
    return call


def compute_value_and_gradient(call, logits, target, epoch=0, index=range(6)):
    logits = logits.clone().requires_grad_()
    out_of_fold = {"held_out": logits.detach().flip(1).softmax(1), "likelihood": (torch.eye(7) * 0.3 + 0.1)[LABELS]}
    value, corrected = call(logits, target, epoch=epoch, index=torch.tensor(index), **out_of_fold)
    return value.detach(), torch.autograd.grad(value.sum(), logits)[0], corrected


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["name"])
def test_value_and_gradient_match_reference(case):
    call = prepare_loss(BUILDERS[case["name"]](case["params"]))
    for step in case.get("calls", [case]):
        target = torch.tensor(REFERENCE[case["target"]])
        value, gradient, corrected = compute_value_and_gradient(
            call, LOGITS, target, case.get("epoch", 0), step.get("indices", range(6))
        )
        assert value.item() == pytest.approx(step["value"], rel=1e-5)
        torch.testing.assert_close(gradient, torch.tensor(step["grad"]), rtol=1e-4, atol=2e-6)
    assert (None if corrected is None else corrected.tolist()) == case.get("corrected_targets")


def build_all_losses():
    study = yaml.safe_load((TESTS.parent / "configs/studies/losses.yaml").read_text())
    parser = ArgumentParser()
    parser.add_argument("--loss", type=losses.Loss)
    shipped = [
        parser.instantiate(parser.parse_object({"loss": spec})).loss for spec in study["axes"]["model.loss"].values()
    ]
    return [*shipped, *(build() for build in SIMPLE_LOSSES), losses.ForwardCorrection(torch.eye(7).tolist())]


ALL_LOSSES = build_all_losses()


@given(st.lists(st.sampled_from([-1e4, -100.0, -20.0, 0.0, 0.5, 20.0, 100.0, 1e4]), min_size=42, max_size=42))
def test_losses_stay_finite_at_extreme_logits(logits):
    for loss in ALL_LOSSES:
        call = prepare_loss(loss)
        for epoch in (0, 30):
            value, gradient, _ = compute_value_and_gradient(call, torch.tensor(logits).view(6, 7), LABELS, epoch)
            assert value.isfinite() and gradient.isfinite().all(), loss


@pytest.mark.parametrize(
    "build",
    [
        *SIMPLE_LOSSES,
        losses.HeldOutLoss,
        lambda reduction: losses.SparseRegularization(losses.GCELoss(reduction=reduction)),
    ],
)
def test_reductions_agree_under_autocast(build):
    def compute_value(reduction):
        return compute_value_and_gradient(prepare_loss(build(reduction=reduction)), LOGITS.bfloat16(), LABELS)[0]

    per_sample = compute_value("none")
    assert per_sample.shape == (6,) and per_sample.dtype == torch.float32
    with torch.autocast("cpu"):
        torch.testing.assert_close((compute_value("mean"), compute_value("sum")), (per_sample.mean(), per_sample.sum()))


def test_class_indices_equal_one_hot_targets():
    one_hot = nn.functional.one_hot(LABELS, 7)
    assert losses.HillLoss()(LOGITS, LABELS) == losses.HillLoss()(LOGITS, one_hot)
    torch.testing.assert_close(losses.SPLC()(LOGITS, LABELS, 1), losses.SPLC()(LOGITS, one_hot, 1))


def test_switch_changes_loss_at_epoch_and_forwards_corrections():
    call = prepare_loss(losses.Switch(nn.CrossEntropyLoss(), losses.SPLC(), at_epoch=3))
    before, after = (compute_value_and_gradient(call, LOGITS, LABELS, epoch) for epoch in (2, 3))
    assert before[0] == nn.functional.cross_entropy(LOGITS, LABELS) and before[2] is None
    torch.testing.assert_close((after[0], after[2]), losses.SPLC()(LOGITS, LABELS, 3))


def test_logit_adjustment_gradient_vanishes_at_label_prior():
    target = torch.tensor([0, 0, 0, 1])
    for loss in (
        losses.LogitAdjustment(nn.CrossEntropyLoss(), prior=[3, 1]),
        losses.LogitAdjustment(nn.CrossEntropyLoss()),
    ):
        loss.setup(4, 2)
        for _ in range(200):
            bias = torch.zeros(2, requires_grad=True)
            loss(bias.expand(4, 2), target).backward()
        assert bias.grad.abs().max() < 1e-3  # 0.25 without the adjustment


@pytest.mark.parametrize(
    "matrix",
    [
        torch.eye(3),
        torch.full((3, 3), 0.2) + 0.4 * torch.eye(3),
        torch.tensor([[0.6, 0.4, 0], [0.3, 0.7, 0], [0, 0.1, 0.9]]),
    ],
)
def test_adaptive_loss_em_recovers_transition_matrix(matrix, monkeypatch):
    monkeypatch.setattr(noise_adaptive, "_MIN_RELATIVE_RATE", 0)  # the floor is meant for in-sample predictions
    torch.manual_seed(0)
    probabilities = (4 * torch.randn(20_000, 3) + torch.tensor([3.0, 0, 0])).softmax(1)
    true = torch.multinomial(probabilities, 1)[:, 0]
    given_labels = torch.multinomial(matrix[true], 1)[:, 0]
    _, estimate, posterior = noise_adaptive._run_em(probabilities.double(), given_labels)
    torch.testing.assert_close(estimate.float(), matrix, atol=0.04, rtol=0)
    assert (posterior.argmax(1) == true).float().mean() > (probabilities.argmax(1) == true).float().mean()


@pytest.mark.parametrize(
    "build", [*SIMPLE_LOSSES, lambda: losses.ForwardCorrection((torch.eye(7) * 0.3 + 0.1).tolist())]
)
@given(weight=st.floats(0, 1, width=32))
def test_soft_target_gives_expected_loss(build, weight):
    one_hot = torch.eye(7)
    other_labels = (LABELS + 2) % 7
    soft = weight * one_hot[LABELS] + (1 - weight) * one_hot[other_labels]
    mixed, first, second = (
        compute_value_and_gradient(prepare_loss(build()), LOGITS, target, 2) for target in (soft, LABELS, other_labels)
    )
    for output_index in (0, 1):
        torch.testing.assert_close(
            mixed[output_index],
            weight * first[output_index] + (1 - weight) * second[output_index],
            atol=1e-5,
            rtol=1e-5,
        )


@pytest.mark.parametrize("build", [losses.SPLC, losses.HillLoss, losses.BCELoss, losses.AsymmetricLoss])
def test_minus_one_target_is_negative(build):
    ones = torch.eye(7)[LABELS]
    torch.testing.assert_close(
        *(compute_value_and_gradient(prepare_loss(build()), LOGITS, t, 1) for t in (2 * ones - 1, ones))
    )


@pytest.mark.parametrize("loss", [losses.GCELoss(), losses.ForwardCorrection(torch.eye(7).tolist())])
def test_minus_one_index_is_rejected(loss):
    with pytest.raises((IndexError, RuntimeError)):
        loss(LOGITS, torch.full((6,), -1))


def test_nested_loss_receives_declared_context_and_sharpened_views():
    def inner(logits, target, features, other_logits):
        return (logits - other_logits).sum() + features.sum()

    call = LossCall(WeightedSum([losses.SparseRegularization(inner, tau=0.5, lambda0=0)]))
    assert call.needs("features") and call.needs("other_logits") and not call.needs("index")
    value, _ = call(LOGITS, LABELS, epoch=0, features=torch.ones(3), other_logits=LOGITS - 1)
    assert value.item() == pytest.approx(42 / 0.5 + 3)
    with pytest.raises(ValueError, match="takes 'teacher'"):
        LossCall(lambda logits, target, teacher: 0)


@pytest.mark.parametrize(
    ("actual_loss", "expected_loss"),
    [
        (losses.BCELoss(), nn.BCEWithLogitsLoss(reduction="sum")),
        (losses.AsymmetricLoss(reduction="mean"), AsymmetricLossMultiLabel(disable_torch_grad_focal_loss=True)),
        (losses.AsymmetricLoss(2, 0, 0, "mean"), AsymmetricLossMultiLabel(2, 0, 0, disable_torch_grad_focal_loss=True)),
    ],
)
def test_multi_label_losses_match_torch_and_timm(actual_loss, expected_loss):
    target = torch.eye(7)[LABELS] + torch.eye(7)[(LABELS + 3) % 7]
    torch.testing.assert_close(
        *(compute_value_and_gradient(prepare_loss(loss), LOGITS, target) for loss in (actual_loss, expected_loss))
    )


@pytest.mark.parametrize(
    "loss", [losses.ELRLoss(), losses.NoiseAdaptiveLoss(), losses.LogitAdjustment(losses.MAELoss())]
)
def test_call_before_setup_raises_input_error(loss):
    with pytest.raises(LossInputError, match=rf"{type(loss).__name__} .* setup\(num_samples, num_classes\)"):
        compute_value_and_gradient(LossCall(loss), LOGITS, LABELS)


def test_docstring_examples_match_output():
    for module in {inspect.getmodule(getattr(losses, name)) for name in losses.__all__ if name != "Loss"}:
        results = doctest.testmod(module, extraglobs={"torch": torch}, verbose=False)
        assert results.attempted > 0 and results.failed == 0, module
