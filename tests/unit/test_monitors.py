"""A callback can monitor ``val/NAME`` as ``val_NAME``, unless user code logs that key."""

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import NoisyClassifier


def record_constant(trainer, module):
    module.log("val_loss", 1.0)


class LoggingSubclass(NoisyClassifier):
    def on_validation_epoch_end(self):
        for split in ["val"]:
            self.log(f"{split}_loss", 1.0)


class DelegatingCallback(Callback):
    def on_validation_epoch_end(self, trainer, module):
        record_constant(trainer, module)


def fit_model(model_class, *callbacks):
    model = model_class(["a", "b"], (32, 32), backbone="test_resnet", pretrained=False)
    loader = DataLoader(TensorDataset(torch.rand(4, 3, 32, 32), torch.arange(4) % 2), batch_size=4)
    trainer = Trainer(
        max_epochs=2,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=1,
    )
    trainer.fit(model, loader, loader)
    return trainer


@pytest.mark.parametrize("name", ["loss", "accuracy"])
def test_alias_is_monitored_but_not_recorded(name, tmp_path):
    alias = f"val_{name}"
    checkpoint = ModelCheckpoint(tmp_path, monitor=alias)
    trainer = fit_model(NoisyClassifier, EarlyStopping(alias), checkpoint)
    history = trainer.lightning_module.history
    history.add_user_metrics(trainer)
    values = [row[f"val/{name}"] for row in history.rows]
    assert trainer.callback_metrics[alias].item() == pytest.approx(values[-1])
    assert checkpoint.best_model_score.item() == pytest.approx(min(values))
    assert alias not in history.rows[-1]
    assert alias not in trainer.logged_metrics


@pytest.mark.parametrize(
    ("model_class", "callback"),
    [
        (LoggingSubclass, Callback()),
        (NoisyClassifier, DelegatingCallback()),
        (NoisyClassifier, LambdaCallback(on_train_epoch_end=record_constant)),
    ],
)
def test_user_metric_overrides_alias(model_class, callback):
    early_stopping = EarlyStopping("val_loss")
    trainer = fit_model(model_class, callback, early_stopping)
    history = trainer.lightning_module.history
    history.add_user_metrics(trainer)
    assert early_stopping.best_score == 1
    assert history.rows[-1]["val_loss"] == 1
