"""The classifier's scores, parameter groups and pooling."""

from functools import partial

import torch

from lightning_modules import NoisyClassifier
from lightning_modules.tasks import SingleLabel


def test_absent_class_is_excluded_from_averages():
    scores = SingleLabel("abc").score_logits(
        torch.tensor([[2.0, 0, 0], [1, 2, 0]]), torch.tensor([0, 1]), torch.ones(3)
    )
    assert scores["auroc_macro"] == scores["balanced_accuracy"] == 1 and scores["recall"]["c"] is None


def test_layer_decay_and_weight_decay_apply_to_expected_parameters():
    optimizer = partial(torch.optim.AdamW, lr=1.0, weight_decay=0.05)
    model = NoisyClassifier(
        ["a", "b"],
        (32, 32),
        backbone="test_vit",
        pretrained=False,
        optimizer=optimizer,
        layer_decay=0.5,
        head_lr_scale=10,
    )
    network = model.network
    optimizer = model.optimization.create_optimizer(model)
    settings = {
        id(p): (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for p in group["params"]
    }
    assert len(settings) == len(list(network.parameters()))
    assert settings[id(network.output.weight)] == (10, 0.05) and settings[id(network.output.bias)] == (10, 0)
    earlier, later = (settings[id(block.attn.qkv.weight)] for block in network.backbone.blocks[:2])
    assert earlier == (later[0] / 2, 0.05)


def test_token_pooling_uses_timm_class_token():
    options = {"backbone": "test_vit", "pretrained": False, "layers": [2, 5], "pooling": ("token", "centre")}
    network = NoisyClassifier(["a", "b"], (64, 64), **options).network.eval()
    images = torch.rand(3, 3, 64, 64)
    vit = network.backbone
    expected = []
    tokens = vit._pos_embed(vit.patch_embed((images - network.pixel_mean) / network.pixel_std))
    for depth, block in enumerate(vit.blocks):
        tokens = block(tokens)
        if depth in (2, 5):
            normed = vit.norm(tokens)
            expected += [normed[:, 0], normed[:, 1:].view(3, 4, 4, -1)[:, 1:3, 1:3].mean((1, 2))]
    torch.testing.assert_close(network.extract_features(images), torch.cat(expected, 1))
