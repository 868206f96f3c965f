"""One LightningModule for any loss and any timm backbone."""

import warnings
from collections.abc import Sized
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor

from lightning_modules.batches import Batch, check_pixels, convert_batch, get_training_data
from lightning_modules.callbacks.compiling import Compile
from lightning_modules.callbacks.ddp import BroadcastBuffers, prepare_ddp
from lightning_modules.callbacks.evaluation import Evaluation
from lightning_modules.callbacks.history import History
from lightning_modules.callbacks.mixup import Mixup
from lightning_modules.callbacks.seeding import SeedEachEpoch
from lightning_modules.callbacks.weight_average import WeightAverage
from lightning_modules.checkpointable import ARCHITECTURE, CheckpointableModule
from lightning_modules.distributed import gather_global_batch
from lightning_modules.hardware import get_inference_batch_size
from lightning_modules.networks.backbones import HeadSettings, NetworkSettings, Pooling, check_layers, check_patch_size
from lightning_modules.networks.feature_extractor import FeatureSettings, create_extractor
from lightning_modules.networks.network import FrozenNetwork, Network, find_networks
from lightning_modules.noise_estimation import OutOfFoldEstimator
from lightning_modules.optimization import Optimization
from lightning_modules.tasks import create_task
from losses import Loss, LossCall, describe_loss, setup_loss
from losses.calling import HELD_OUT_KEYS
from noisyderm.contracts import FeatureRequest, InputRequest, TrainingData
from noisyderm.errors import InputError
from noisyderm.estimation.noise_estimate import NoiseEstimate


class NoisyClassifier(CheckpointableModule):
    """An image classifier that takes any loss. A training method subclasses it.

    Args:
        classes: Class names, in the order of the logits.
        image_size: Height and width of the input.
        loss: Any callable ``(logits, target)``; docs/extending.md lists what else it may declare. By default
            cross-entropy, or its binary form.
        backbone: A timm model name.
        pretrained: Whether to start from timm's weights, or the path of a weights file.
        frozen: Train the head alone, on cached features.
        cached_views: Flipped views of each image whose features a frozen run trains on.
        layers: Blocks whose pooled outputs are joined as features; by default, the backbone's own output.
        pooling: What is taken from each of ``layers``: the class token, or the patches' mean, central mean or max.
        hidden: Width of the head's hidden layer; 0 gives a linear head.
        hidden_norm: BatchNorm and ReLU after the hidden layer, in place of GELU.
        dropout: Dropout before the last layer.
        drop_path: Stochastic depth in the backbone.
        test_views: Views whose logits are averaged in validation, testing and prediction: four flips of the image,
            then four of its central 80%.
        optimizer: Any torch optimiser.
        layer_decay: Factor on the learning rate from one backbone layer to the one before it.
        head_lr_scale: Factor on the head's learning rate.
        scheduler: Any torch scheduler; by default a cosine, stepped each batch.
        warmup: Fraction of the steps over which the default schedule warms up.
        ema_decay: Evaluate and save a moving average of the weights with this decay; 0 turns it off.
        compile: Use torch.compile; by default on CUDA, when the run is long enough to gain.
        mixup: Mix pairs of samples, with weights from a beta distribution of this parameter; 0 turns it off.
        monitor: The logged validation score that chooses the best checkpoint; by default accuracy, or mAP.
        monitor_mode: Whether its minimum or its maximum is best; by default the minimum if its name ends in loss.
        augmented_views: A frozen run trains on this many cached draws of the training transforms, in place of flips.
        multi_label: An image may have any number of classes; under the CLI, the data say so.
        held_out_layers: The ``layers`` whose frozen features the noise estimator gets, if not the network's own.
        int8: On a CPU without bf16, extract a frozen vision transformer's features of the training images in 8-bit
            integers, which is faster. Scores and predictions never use them.
        scheduler_interval: When ``scheduler`` steps; by default each epoch, but OneCycleLR and CyclicLR each batch.
    """

    class_prior: Tensor
    _estimator: OutOfFoldEstimator | None = None

    def __init__(
        self,
        classes: list[str],
        image_size: tuple[int, int],
        loss: Loss | None = None,
        backbone: str = "resnet18",
        pretrained: bool | str = True,
        frozen: bool = False,
        cached_views: Literal[1, 2, 3, 4] = 2,
        layers: list[int] | None = None,
        pooling: tuple[Pooling, ...] = ("mean",),
        hidden: int = 0,
        hidden_norm: bool = False,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        test_views: Literal[1, 2, 3, 4, 5, 6, 7, 8] = 1,
        optimizer: OptimizerCallable = torch.optim.AdamW,
        layer_decay: float = 1.0,
        head_lr_scale: float = 1.0,
        scheduler: LRSchedulerCallable | None = None,
        warmup: float = 0.1,
        ema_decay: float = 0.0,
        compile: bool | None = None,
        mixup: float = 0.0,
        monitor: str | None = None,
        monitor_mode: Literal["min", "max"] | None = None,
        augmented_views: int = 0,
        multi_label: bool = False,
        held_out_layers: list[int] | None = None,
        int8: bool = False,
        scheduler_interval: Literal["epoch", "step"] | None = None,
    ) -> None:
        classes = [str(name) for name in classes]
        image_size = (image_size[0], image_size[1])
        arguments = locals()
        super().__init__({name: arguments[name] for name in ARCHITECTURE})
        self.save_hyperparameters(self.architecture, logger=False)
        self.optimization = Optimization(
            optimizer, layer_decay, head_lr_scale, scheduler, warmup, scheduler_interval, ema_decay, mixup, compile
        )
        self.feature_settings = FeatureSettings(cached_views, augmented_views, held_out_layers, int8)
        self.classes = classes
        self.image_size = image_size
        self.multi_label = multi_label
        self.task = create_task(classes, multi_label)
        self.loss = LossCall(self.task.create_default_loss() if loss is None else loss)
        self.task.check_loss(self.loss)
        if not 0 <= dropout <= 1:
            raise InputError(f"dropout must be in [0, 1], not {dropout}")
        head = HeadSettings(len(classes), hidden, hidden_norm, dropout)
        settings = NetworkSettings(image_size, backbone, pretrained, layers, pooling, drop_path, test_views, head)
        self.network = FrozenNetwork(settings) if frozen else Network(settings)
        self.register_buffer("class_prior", torch.full((len(classes),), 1 / len(classes)))
        self.noise_estimate: NoiseEstimate | None = None  # set before training, if the loss declares held_out
        self.monitor = monitor or f"val/{self.task.headline[0]}"
        is_loss = self.monitor.endswith("loss") and not self.monitor.startswith(f"val/{self.task.per_class}/")
        self.monitor_mode = monitor_mode or ("min" if is_loss else "max")
        self.evaluation = Evaluation(self.task)
        self.history = History(self.task, self.evaluation, self.loss.name)
        self.record_network_structure()

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of images that are uint8 or in [0, 1], shaped (batch, 3, height, width)."""
        return self.network.predict(images)

    def run_network(self, network: Network, batch: Batch) -> Batch:
        """Return the global batch's ``logits``, ``target``, ``index`` and whatever else the loss declares."""
        step: Batch = {name: batch[name] for name in ("target", "index", *HELD_OUT_KEYS) if name in batch}
        if "other_inputs" in batch:
            logits, features = network(torch.cat([batch["inputs"], batch["other_inputs"]]))
            step["logits"], step["other_logits"] = logits.chunk(2)
        else:
            step["logits"], features = network(batch["inputs"])
        if self.loss.needs("features"):
            step["features"] = features[: len(step["logits"])].float()
        world_size = self.trainer.world_size
        return {name: gather_global_batch(values, self.global_rank, world_size) for name, values in step.items()}

    def apply_loss(self, loss: LossCall, step: Batch) -> dict[str, Any]:
        """Compute the loss, and return it with the tensors from which the training metrics are computed."""
        with torch.autocast(self.device.type, enabled=False):
            value, corrected = loss(epoch=self.current_epoch, **step)
        if value.numel() != 1:
            raise InputError(f"A loss must return one number, not {tuple(value.shape)}: set its reduction to mean")
        tracked = {"logits": step["logits"].detach().clone(), "target": step["target"], "index": step.get("index")}
        return {"loss": value, "corrected": corrected, **tracked}

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        return self.apply_loss(self.loss, self.run_network(self.network, batch))

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.evaluation.add_batch(self(batch["inputs"]), batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.evaluation.add_batch(self(batch["inputs"]), batch)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self.task.activation.compute_probabilities(self(batch["inputs"]))

    def diagnostics(self, epoch: int) -> dict[str, Any]:
        """Return the loss's diagnostics. Numbers are logged as ``loss/NAME``; all go into result.json."""
        return describe_loss(self.loss, epoch) | (self.noise_estimate.summarize() if self.noise_estimate else {})

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Batch:
        batch = convert_batch(batch, include_index=self.trainer.training and self.loss.needs("index"))
        check_pixels(batch["inputs"])
        return batch

    def get_estimator(self, trainer: Trainer) -> OutOfFoldEstimator:
        """Return the noise estimator for this network, on the trainer's device and in its precision."""
        if not self.has_initial_weights:
            hint = "give load_from_checkpoint the first run's pretrained, and its held_out_layers if it had any"
            raise InputError(f"Noise estimation needs the backbone as it was before training: {hint}")
        device = trainer.strategy.root_device
        estimator = OutOfFoldEstimator(self.network, self.feature_settings, device, trainer.precision)
        if self._estimator is None or self._estimator != estimator:  # the previous one may have built a backbone
            self._estimator = estimator
        return self._estimator

    def build_input_request(self, trainer: Trainer) -> InputRequest:
        """Describe the batches that this model needs, on the trainer's device and in its precision."""
        device = trainer.strategy.root_device
        features = None
        if self.network.compute_fingerprint():
            settings = self.feature_settings
            test_views = self.network.settings.test_views
            features = FeatureRequest(
                train_extractor=create_extractor(self.network, device, trainer.precision, settings.int8),
                eval_extractor=create_extractor(self.network, device, trainer.precision, allow_int8=False),
                train_view_count=settings.augmented_views or max(settings.cached_views, test_views),
                eval_view_count=0 if self.has_user_override("forward") else test_views,
                augmented=settings.augmented_views > 0,
            )
        second_view = self.loss.needs("other_logits")
        batch_size = get_inference_batch_size(device, self.image_size)
        arrays = self.noise_estimate.sample_arrays if self.noise_estimate else {}
        return InputRequest(
            self.classes, self.image_size, self.multi_label, second_view, batch_size, self.provenance, features, arrays
        )

    def prepare_training(self, data: TrainingData, trainer: Trainer) -> None:
        """Cache the inputs and, if the loss declares it, estimate the label noise. A repeated call reads the caches."""
        estimator = self.get_estimator(trainer) if self.loss.needs(*HELD_OUT_KEYS) else None
        data.build_caches(self.build_input_request(trainer))
        self.noise_estimate = estimator.estimate_noise(data, ["train"]) if estimator else None

    def setup(self, stage: str) -> None:
        if self.evaluation not in self.trainer.callbacks:  # type: ignore[attr-defined]
            raise InputError("An overridden configure_callbacks must include the callbacks of its superclass")
        warnings.filterwarnings("ignore", "You have overridden `on_before_batch_transfer` in `LightningModule`")
        self.detect_network_change()
        if stage != "fit":
            return
        self.noise_estimate = None
        if data := get_training_data(self.trainer):
            self.prepare_training(data, self.trainer)
            labels = data.get_train_labels("given")
            sample_count = len(labels)
            features = data.sample_features()
            estimate = self.noise_estimate
            counts = torch.from_numpy(estimate.posterior.sum(0)) if estimate else self.task.count_classes(labels)
            bias = self.task.compute_initial_bias(counts, sample_count, self.loss)
        else:
            self.trainer.fit_loop.setup_data()
            dataset = getattr(self.trainer.train_dataloader, "dataset", None)
            sample_count = len(dataset) if isinstance(dataset, Sized) else 0
            features = None
            bias = torch.zeros(len(self.classes))
        setup_loss(self, sample_count, len(self.classes), self.network.output.in_features)
        prepare_ddp(self.trainer.strategy, self)
        if not self.is_trained:
            for network in find_networks(self).values():
                network.start_head(bias, features)

    def check_network_settings(self) -> None:
        """Reject settings that the backbone would misinterpret. A trained model keeps them, so it is not checked."""
        settings = self.network.settings
        check_patch_size(self.network.backbone, settings)
        for layers in (settings.layers, self.feature_settings.held_out_layers):
            check_layers(self.network.backbone, layers, settings)

    def on_fit_start(self) -> None:
        if not self.is_trained:
            self.check_network_settings()
        self.is_trained = True
        if data := get_training_data(self.trainer):
            self.provenance = data.build_provenance(self.provenance)

    def configure_callbacks(self) -> list[Callback]:
        # Disabled ones too: each replaces the instance that an earlier model has left in the Trainer.
        mixup = Mixup(self.optimization.mixup, self.task)
        average = WeightAverage(self.optimization.ema_decay)
        compiler = Compile(self.optimization.compile)
        return [SeedEachEpoch(), mixup, average, compiler, BroadcastBuffers(), self.evaluation, self.history]

    def configure_optimizers(self) -> Any:
        return self.optimization.configure_optimizers(self, self.trainer, is_new_run=not self.is_trained)
