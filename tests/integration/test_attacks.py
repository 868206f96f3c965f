"""The attacks, against Foolbox, and the ``attack`` command."""

import json
import shutil

import foolbox
import pytest
import torch
from support import get_last_checkpoint, read_result, run_cli

from lightning_modules.checkpoints import read_checkpoint
from studies.attack.perturbations import apply_sign_step, compute_cross_entropy, compute_input_gradients, run_pgd
from studies.runs.restore import restore_run


@pytest.mark.parametrize("run_fixture", ["run", "frozen_run"])
def test_fgsm_and_pgd_match_foolbox(request, run_fixture):
    path = get_last_checkpoint(request.getfixturevalue(run_fixture))
    _, model, data = restore_run(read_checkpoint(path), path, [], "attack")
    batch = next(iter(data.test_dataloader()))
    images = batch["inputs"] / 255
    model.eval()
    target = model(images).argmax(1)
    foolbox_model = foolbox.PyTorchModel(model, bounds=(0, 1))
    _, gradient = compute_input_gradients(model, images, target, compute_cross_entropy)
    fgsm = foolbox.attacks.FGSM()(foolbox_model, images, target, epsilons=0.007)[1]
    torch.testing.assert_close(apply_sign_step(images, images, gradient, 0.007, 0.007), fgsm)
    outcomes = []
    for epsilon in (0.5 / 255, 2 / 255, 8 / 255, 32 / 255):
        attack = foolbox.attacks.LinfPGD(abs_stepsize=epsilon / 4, steps=10, random_start=False)
        _, expected, is_misclassified = attack(foolbox_model, images, target, epsilons=epsilon)
        actual, is_robust = run_pgd(model, images, target, compute_cross_entropy, gradient, epsilon)
        assert is_robust.equal(~is_misclassified) and (actual - images).abs().max() <= epsilon + 1e-6
        assert ((actual - expected)[is_robust].abs() > 1e-6).sum() <= 0.01 * actual[
            is_robust
        ].numel()  # signs of gradients near 0
        outcomes += is_robust.tolist()
    assert 0 < sum(outcomes) < len(outcomes)


def attack_run_copy(run, directory, logit_scale=1):
    run = shutil.copytree(run, directory)
    checkpoint = torch.load(get_last_checkpoint(run))
    for name in ("weight", "bias"):
        checkpoint["state_dict"][f"network.output.{name}"] *= logit_scale
    torch.save(checkpoint, get_last_checkpoint(run))
    run_cli("attack", run, "--epsilons", 1, 8)
    assert (run / "attacks.png").exists()
    return json.loads((run / "attacks.json").read_text())


def test_gradient_masking_is_reported_for_saturated_softmax(frozen_run, tmp_path, capsys):
    plain = attack_run_copy(frozen_run, tmp_path / "plain")
    assert plain["accuracy"]["clean"] == pytest.approx(read_result(frozen_run)["test"]["last"]["accuracy"])
    assert (
        plain["accuracy"]["worst_case"]
        <= plain["accuracy"]["pgd"]
        < plain["accuracy"]["fgsm"]
        < plain["accuracy"]["clean"]
    )
    assert all(
        low <= plain["accuracy"][name] <= high and low < high for name, (low, high) in plain["interval_95"].items()
    )
    assert not plain["gradient_masking"] and "overstates" not in capsys.readouterr().out
    saturated = attack_run_copy(frozen_run, tmp_path / "saturated", logit_scale=2**14)  # the same decisions
    assert saturated["accuracy"]["fgsm"] > plain["accuracy"]["fgsm"]
    assert saturated["accuracy"]["pgd_margin"] == plain["accuracy"]["pgd_margin"]
    assert saturated["gradient_masking"] and "overstates" in capsys.readouterr().out
