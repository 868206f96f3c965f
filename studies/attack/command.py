"""``attack``: a run's test accuracy under random noise, FGSM and PGD."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules import NoisyDataModule
from datamodules.inputs.batches import stack_images
from lightning_modules import NoisyClassifier
from lightning_modules.checkpoints import read_checkpoint
from lightning_modules.hardware import get_inference_batch_size, select_device
from noisyderm.estimation.ensembles import split_indices
from noisyderm.images.decoding import load_row_images
from noisyderm.io.outputs import check_replaceable, lock_output
from noisyderm.io.progress import track_progress
from noisyderm.statistics.intervals import compute_proportion_interval
from noisyderm.statistics.metrics import compute_proportion
from studies.arguments import CommandParser, parse_positive_int
from studies.attack.perturbations import OBJECTIVES, apply_sign_step, compute_input_gradients, run_pgd
from studies.attack.record import AttackResult, AttackSettings
from studies.prediction import Predictor
from studies.report.forms.figures import plot_attack_curves, save_figure
from studies.runs.restore import restore_run
from studies.runs.run_directory import RunDirectory

logger = logging.getLogger(__name__)

# The reference study's strengths, in 255ths.
_REFERENCE = {"gaussian": 8.0, "uniform": 8.0, "fgsm": 1.785, "fgsm_margin": 1.785, "pgd": 8.0, "pgd_margin": 8.0}
_MASKING_GAP = 0.02
_Attack = tuple[str, float]  # its name and strength


def _get_strengths(settings: AttackSettings, attack: str) -> list[float]:
    return sorted({*map(float, settings.epsilons), _REFERENCE[attack]})


def draw_stratified_subset(labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Draw exactly ``size`` row indices, with class proportions as close to those of ``labels`` as possible."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    size = min(size, len(labels))
    return np.sort(by_class[((np.arange(size) + 0.5) * len(labels) / size).astype(int)])


def _attack_batch(
    model: NoisyClassifier, images: Tensor, target: Tensor, settings: AttackSettings, generator: torch.Generator
) -> dict[_Attack, Tensor]:
    """Return which images are still classified correctly, by attack and strength."""

    @torch.no_grad()
    def find_correct(perturbed: Tensor) -> Tensor:
        return model(perturbed.clamp(0, 1)).argmax(1) == target

    logits, *gradients = compute_input_gradients(model, images, target, *OBJECTIVES.values())
    clean = logits.argmax(1) == target
    outcomes = {("clean", 0.0): clean, ("saturated", 0.0): clean & (logits.softmax(1).amax(1) == 1)}
    gaussian = torch.randn(images.shape, generator=generator)
    uniform = torch.rand(images.shape, generator=generator) * 2 - 1
    for name, direction in (("gaussian", gaussian), ("uniform", uniform)):
        for strength in _get_strengths(settings, name):
            outcomes[name, strength] = find_correct(images + strength / 255 * direction.to(images.device))
    for (suffix, objective), gradient in zip(OBJECTIVES.items(), gradients, strict=True):
        for strength in _get_strengths(settings, "fgsm"):
            perturbed = apply_sign_step(images, images, gradient, strength / 255, strength / 255)
            outcomes["fgsm" + suffix, strength] = find_correct(perturbed)
        mask = clean
        for strength in _get_strengths(settings, "pgd"):  # a misclassification in a smaller ball is also in this one
            _, robust = run_pgd(model, images[mask], target[mask], objective, gradient[mask], strength / 255)
            mask = outcomes["pgd" + suffix, strength] = mask.masked_scatter(mask, robust)
    return outcomes


def _score_outcomes(outcomes: dict[_Attack, np.ndarray], groups: list[str], settings: AttackSettings) -> AttackResult:
    clean = outcomes["clean", 0.0]
    saturated_fraction = outcomes.pop(("saturated", 0.0)).sum() / max(1, clean.sum())
    headline = {"clean": clean} | {name: outcomes[name, strength] for name, strength in _REFERENCE.items()}
    headline["worst_case"] = np.all(list(headline.values()), axis=0)
    accuracy = {name: float(compute_proportion(hits)) for name, hits in headline.items()}
    curves: dict[str, list[tuple[float, float]]] = {name: [] for name in (*_REFERENCE, "worst_case")}
    for (name, strength), hits in outcomes.items():
        if name != "clean":
            curves[name].append((strength, float(compute_proportion(hits))))
    for limit in sorted(set(settings.epsilons)):  # the strengths at which every attack was run
        hits = np.all([hits for (_, strength), hits in outcomes.items() if strength <= limit], axis=0)
        curves["worst_case"].append((limit, float(compute_proportion(hits))))
    return AttackResult(
        images=len(clean),
        settings=settings,
        strengths_in_255ths=_REFERENCE,
        accuracy=accuracy,
        interval_95={name: compute_proportion_interval(hits, groups) for name, hits in headline.items()},
        curves=curves,
        saturated_share=saturated_fraction,
        gradient_masking=bool(saturated_fraction > 0 and accuracy["fgsm"] - accuracy["fgsm_margin"] > _MASKING_GAP),
    )


def _attack_test_split(model: NoisyClassifier, data: NoisyDataModule, settings: AttackSettings) -> AttackResult:
    """Attack in float32, because half precision would round small perturbations away."""
    model.task.check_single_label("attack")
    model.check_no_transfer_hooks()
    device = select_device()
    model.to(device).eval().requires_grad_(False)
    rows = data.part("test")
    rows = rows.iloc[draw_stratified_subset(rows["original"].to_numpy(), settings.subset or len(rows), settings.seed)]
    generator = torch.Generator().manual_seed(settings.seed)
    batch_size = min(32, get_inference_batch_size(device, data.size) // 2)
    pipeline = Predictor(model).pipeline
    pixels = load_row_images(rows, data.size, pipeline.bit_depth)
    batches = []
    with track_progress("attack", len(rows), "image") as progress:
        for indices in split_indices(len(rows), batch_size):
            images = stack_images([pipeline(pixels[index]) for index in indices.tolist()]).to(device) / 255
            target = torch.tensor(rows["original"].to_numpy()[indices], device=device)
            batches.append(_attack_batch(model, images, target, settings, generator))
            progress.update(len(indices))
    outcomes = {key: torch.cat([batch[key] for batch in batches]).cpu().numpy() for key in batches[0]}
    return _score_outcomes(outcomes, rows["group"].tolist(), settings)


def attack_run(run: RunDirectory, settings: AttackSettings, overrides: Sequence[str] = ()) -> AttackResult:
    """Attack the run's last checkpoint, and write attacks.json and its figures."""
    run.check_finished()
    with lock_output(run.attacks):
        check_replaceable(run.attacks, {"curves", "gradient_masking"}, figures=True)
        path = run.get_checkpoint_path()
        _, model, data = restore_run(read_checkpoint(path), path, overrides, "attack")
        result = _attack_test_split(model, data, settings)
        result.write(run.attacks)
        save_figure(plot_attack_curves({"": result}), run.path / "attacks")
    return result


def main(arguments: Sequence[str]) -> None:
    parser = CommandParser("attack", f"{__doc__} --data.root moves the data.")
    parser.add_argument("run", type=Path, help="a run directory")
    parser.add_argument("--subset", type=parse_positive_int, help="attack this many test images, stratified by class")
    parser.add_argument("--seed", type=int, default=0, help="of the subset and the random noise")
    parser.add_argument("--epsilons", type=float, nargs="+", default=AttackSettings.epsilons, help="in 255ths")
    options, overrides = parser.parse_known_args(arguments)
    run = RunDirectory(options.run)
    result = attack_run(run, AttackSettings(options.subset, options.seed, options.epsilons), overrides)
    rows = {name: [_REFERENCE.get(name), value, *result.interval_95[name]] for name, value in result.accuracy.items()}
    table = pd.DataFrame(rows, ["ε × 255", "accuracy", "95% from", "to"], dtype=float).T
    print(f"On {result.images:,} test images:\n{table.to_string(float_format='{:.3f}'.format, na_rep='')}")
    if result.gradient_masking:
        print(
            f"FGSM overstates this run's robustness: the softmax is saturated on {result.saturated_share:.0%} of the"
            " correct predictions, and the same step on the logit margin lowers the accuracy more."
        )
    logger.info(f"Wrote {run.attacks} and attacks.png")
