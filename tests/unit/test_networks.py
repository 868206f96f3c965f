"""Networks, and the training steps that need no Trainer."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from lightning_modules import CoTeaching, NoisyClassifier
from lightning_modules.callbacks.mixup import Mixup
from lightning_modules.tasks import create_task
from noisyderm.errors import InputError


def test_co_teaching_trains_on_peer_small_loss_samples():
    model = CoTeaching(list("abc"), (32, 32), backbone="test_resnet", pretrained=False, forget_rate=0.5, ramp_epochs=2)
    model.trainer = SimpleNamespace(current_epoch=1, global_rank=0, world_size=1)
    images = torch.rand(8, 3, 32, 32)
    target = torch.arange(8) % 3
    losses, peer_losses = (
        cross_entropy(net(images)[0], target, reduction="none") for net in (model.network, model.peer)
    )
    assert set(losses.argsort()[:6].tolist()) != set(peer_losses.argsort()[:6].tolist())
    expected = losses[peer_losses.argsort()[:6]].mean() + peer_losses[losses.argsort()[:6]].mean()
    torch.testing.assert_close(model.training_step({"inputs": images, "target": target}, 0)["loss"], expected)


def test_mixup_mixes_images_and_labels_equally_on_any_world_size():
    def mix_batch(rank, world_size):
        np.random.seed(0)
        labels = torch.arange(2000).chunk(world_size)[rank] % 5
        batch = {"inputs": (255 * torch.eye(5)[labels]).byte().view(-1, 5, 1, 1), "target": labels}
        trainer = SimpleNamespace(global_rank=rank, world_size=world_size)
        Mixup(1.0, create_task("abcde", False)).on_train_batch_start(trainer, SimpleNamespace(device="cpu"), batch, 0)
        torch.testing.assert_close(batch["inputs"].flatten(1), batch["target"])
        return batch["target"]

    single_rank = mix_batch(0, 1)
    assert single_rank.equal(torch.cat([mix_batch(0, 2), mix_batch(1, 2)])) and single_rank.argmax(1).equal(
        torch.arange(2000) % 5
    )
    assert single_rank.amax(1).mean().item() == pytest.approx(0.75, abs=0.01)  # the larger of u and 1 - u


def create_classifier(backbone, **settings):
    return NoisyClassifier(["a", "b"], (32, 32), backbone=backbone, pretrained=False, **settings)


@pytest.mark.parametrize("settings", [{"layers": [1]}, {"held_out_layers": [1]}])
def test_register_token_is_not_pooled_as_class_token(settings):
    with pytest.raises(InputError, match="test_vit2 has no class token"):  # it has one register token
        create_classifier("test_vit2", pooling=("token",), **settings).check_network_settings()
    create_classifier("test_vit", pooling=("token",), **settings).check_network_settings()


def test_drop_path_on_backbone_without_it_is_rejected():
    with pytest.raises(InputError, match=r"drop_path must be 0, not 0\.1"):
        create_classifier("densenet121", drop_path=0.1)


def test_float_images_must_be_scaled_as_uint8_images_are():
    model = create_classifier("test_resnet").eval()
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    torch.testing.assert_close(model(images / 255), model(images))
    for run_network in (model, model.network):
        with pytest.raises(InputError, match="values up to 255"):
            run_network(images.float())


def test_out_of_range_dropout_raises_input_error():
    with pytest.raises(InputError, match=r"dropout must be in \[0, 1\], not 2"):
        NoisyClassifier(["a", "b"], (32, 32), pretrained=False, dropout=2)
