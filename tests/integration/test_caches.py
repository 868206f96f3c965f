import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import albumentations
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image
from support import (
    FROZEN,
    NOISE,
    PREFIX,
    ROOT,
    assert_same_run,
    build_fit_arguments,
    get_cli_error,
    get_last_checkpoint,
    run_cli,
    run_fit,
)
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from datamodules import ISIC2018DataModule
from datamodules.inputs import features, loaders
from datamodules.inputs.providers import InputProvider
from lightning_modules import NoisyClassifier
from noisyderm.images.augmentation import Pipeline
from noisyderm.images.decoding import load_row_images
from noisyderm.io.array_cache import ArrayCache
from studies.machine.process import prepare_process


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NOISYDERM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_only_changed_image_is_recached_and_data_directory_is_unmodified(isic, tmp_path, capsys):
    root = shutil.copytree(isic, tmp_path / "data")
    before = set(root.rglob("*"))
    run_fit(root, tmp_path / "first", *FROZEN)
    Image.new("RGB", (64, 48), "black").save(root / f"{PREFIX}Training_Input/ISIC_0000000.jpg")
    capsys.readouterr()
    run_fit(root, tmp_path / "second", *FROZEN)
    stderr = capsys.readouterr().err
    assert "Caching images: 1 " in stderr and "Caching features: 2 " in stderr
    assert load_row_images(ISIC2018DataModule(str(root)).rows, (32, 32))[0].max() == 0
    assert set(root.rglob("*")) == before


def test_feature_cache_key_includes_weights(isic, tmp_path, cache):
    for seed in (0, 1):  # the backbone is random here
        run_fit(isic, tmp_path / str(seed), *FROZEN, f"--seed_everything={seed}")
    assert len(list(cache.glob("features-*/data.bin"))) == 2


def test_insufficient_disk_space_fails_before_build(isic, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 10**9, 100_000))
    assert "The cache of images needs about" in get_cli_error(*build_fit_arguments(isic, tmp_path / "runs"))


def test_cache_command_ignores_foreign_directories(cache, capsys):
    ArrayCache("images", {}, np.uint8).load_or_compute(["key"], lambda _: [np.zeros((1, 1, 1))])
    next(cache.glob("*/recipe.json")).write_bytes(b"\xff")  # damaged, and not valid UTF-8
    (cache / "images-of-the-user").mkdir()
    run_cli("cache")
    assert capsys.readouterr().out.count("images-") == 1
    run_cli("cache", "--clear")
    assert [directory.name for directory in cache.iterdir() if directory.is_dir()] == ["images-of-the-user"]
    assert cache.stat().st_mode & 0o077 == 0


def test_augmented_views_are_shared_and_extended(isic, tmp_path, capsys):
    import timm
    from safetensors.torch import save_file

    def count_cached_features(view_count, *extra_options):
        save_file(weights, tmp_path / "model.safetensors")
        options = [
            f"--model.pretrained={tmp_path / 'model.safetensors'}",
            f"--model.augmented_views={view_count}",
            *extra_options,
        ]
        run_cli(*build_fit_arguments(isic, tmp_path / "runs", *FROZEN, "--trainer.max_epochs=1", *options))
        return [int(count) for count in re.findall(r"Caching features: (\d+)", capsys.readouterr().err)]

    weights = timm.create_model("test_resnet").state_dict()
    assert count_cached_features(2) == [
        2 * (36 + 71),
        2 * 139,
    ]  # two test views of validation and test images; two augmented views
    assert count_cached_features(2, "--seed_everything=1", *NOISE, "--model.loss=losses.GCELoss") == []
    assert count_cached_features(5) == [3 * 139]
    assert count_cached_features(2, "--data.crop_last=true") == [2 * 139]


def test_augmented_views_match_training_transforms(isic):
    data = ISIC2018DataModule(
        str(isic), image_size=32, crop_scale=None, train_transforms=[albumentations.HorizontalFlip()]
    )
    model = NoisyClassifier(
        data.classes, data.size, backbone="test_resnet", pretrained=False, frozen=True, augmented_views=6
    )
    rows = data.part("train")
    request = model.build_input_request(Trainer(logger=False))
    indices = np.arange(len(rows))
    pipelines = [data.train_pipeline, Pipeline(data.size, [])]
    images = InputProvider(*pipelines).build_eval_batches(rows).read_inputs(indices, None)
    cached = InputProvider(*pipelines, request.features).build_train_batches(rows, {}).read_inputs(indices, None)
    plain, mirrored = (model.network.extract_features(view)[:, None] for view in (images, images.flip(3)))
    is_plain, is_mirrored = (
        torch.isclose(cached.float(), view, rtol=1e-3, atol=1e-5).all(2) for view in (plain, mirrored)
    )
    assert cached.shape[1] == 6 and (is_plain != is_mirrored).all()
    assert 0.45 < is_plain.float().mean() < 0.55 and (is_plain.any(1) & is_mirrored.any(1)).float().mean() > 0.9


def test_worker_features_equal_main_process_features(isic, tmp_path, cache, monkeypatch):
    options = [*FROZEN, "--model.augmented_views=2", "--trainer.max_epochs=1"]
    expected_run = run_fit(isic, tmp_path / "alone", *options)
    run_cli("cache", "--clear", "features")
    plan_counts = []

    def create_worker_loader(batches, plans, device, workers, max_workers):
        plan_counts.append(len(plans))
        return loaders.create_loader(batches, plans, device, 2, max_workers)

    monkeypatch.setattr(features, "create_loader", create_worker_loader)
    assert_same_run(run_fit(isic, tmp_path / "workers", *options), expected_run)
    assert min(plan_counts) > 2


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="int8 needs an x86 CPU")
def test_int8_features_are_close_and_used_only_for_training(isic, tmp_path, cache):
    options = [*FROZEN, "--model.backbone=test_vit", "--model.pooling=[token,mean]", "--model.int8=true"]
    run = run_fit(isic, tmp_path / "runs", *options)
    directories = {
        json.loads(path.read_text())["precision"]: path.parent for path in cache.glob("features-*/recipe.json")
    }
    counts = {precision: len(np.load(directory / "index.npy")) for precision, directory in directories.items()}
    assert counts == {"int8": 2 * 139, "32-true": 2 * (36 + 71)}
    run_cli(
        "predict",
        "--ckpt_path",
        get_last_checkpoint(run),
        "--images",
        isic / f"{PREFIX}Test_Input",
        "--out",
        tmp_path / "p.csv",
    )
    scored, predicted = (pd.read_csv(path, index_col=0) for path in (run / "test_predictions.csv", tmp_path / "p.csv"))
    np.testing.assert_allclose(scored, predicted, atol=3e-3)

    data = ISIC2018DataModule(str(isic), image_size=32)
    model = NoisyClassifier.load_from_checkpoint(get_last_checkpoint(run))
    model.feature_settings = replace(model.feature_settings, int8=True)
    rows = data.part("train")
    request = model.build_input_request(Trainer(logger=False))
    indices = np.arange(len(rows))
    provider = InputProvider(data.train_pipeline, Pipeline(data.size, []), request.features)
    quantized = provider.build_train_batches(rows, {}).read_inputs(indices, None)
    exact = provider.build_eval_batches(rows).read_inputs(indices, None)
    assert 0 < ((quantized - exact) / exact.std(0)).square().mean().sqrt() < 0.2


def test_compile_cache_defaults_to_cache_root(cache, monkeypatch):
    for given, expected in ((default_cache_dir(), str(cache / "torch-compiled")), ("/custom", "/custom")):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", given)  # the first is what importing torch leaves
        prepare_process()
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == expected


def test_import_leaves_opencv_threads_and_environment_unchanged():
    script = (
        "import os, cv2\n"
        "cv2.setNumThreads(3)\n"
        "import datamodules\n"
        "assert cv2.getNumThreads() == 3 and 'NO_ALBUMENTATIONS_UPDATE' not in os.environ"
    )
    environment = {name: value for name, value in os.environ.items() if name != "NO_ALBUMENTATIONS_UPDATE"}
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment).returncode == 0
