"""``Predictor`` with a model that the caller still uses."""

import pytest
import torch
from PIL import Image

from lightning_modules import NoisyClassifier
from studies.prediction import Predictor


@pytest.fixture
def model():
    return NoisyClassifier(["a", "b"], (32, 32), backbone="test_resnet", pretrained=False, dropout=0.5)


def test_predictor_uses_eval_mode_and_restores_each_submodule_mode(model):
    model.network.backbone.layer1.eval()
    modes = [module.training for module in model.modules()]
    state = {name: value.clone() for name, value in model.state_dict().items()}
    image = Image.new("RGB", (40, 30), "brown")
    predictor = Predictor(model)
    probabilities = predictor.classify(image)
    assert [module.training for module in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    expected = model.eval()(predictor.prepare(image)).softmax(1)[0]
    assert list(probabilities.values()) == pytest.approx(expected.tolist())


def test_predictor_leaves_model_on_its_device(model):
    assert Predictor(model, "cpu").model is model
    assert Predictor(model, "meta").model.device.type == "meta"
    assert next(model.parameters()).device.type == "cpu"
    assert Predictor(model.to("meta")).model is model
    assert next(model.parameters()).device.type == "meta"
