import copy
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from datamodules.inputs.batches import stack_images
from lightning_modules import NoisyClassifier
from noisyderm.errors import InputError
from noisyderm.images.augmentation import Pipeline
from noisyderm.images.decoding import convert_to_pixels, decode_image
from noisyderm.io.files import DataFile
from noisyderm.statistics.operating_point import read_operating_point


class Predictor:
    """A trained model with its preprocessing. Loading runs and imports nothing from the checkpoint.

    Args:
        checkpoint_path: A checkpoint, or a loaded model, whose device and training mode are left unchanged.
        device: Where the model runs; by default the CPU, or a loaded model's device. On another device, a copy runs.
        decision: The file that ``calibrate`` wrote for this checkpoint. Probabilities are then calibrated.

    Example:
        >>> Predictor("RUN/checkpoints/last.ckpt").classify("lesion.jpg")  # doctest: +SKIP
        {'MEL': 0.03, 'NV': 0.95, ...}
    """

    def __init__(
        self,
        checkpoint_path: str | Path | NoisyClassifier,
        device: str | None = None,
        decision: str | Path | None = None,
    ) -> None:
        if not isinstance(checkpoint_path, NoisyClassifier):
            self.model = NoisyClassifier.load_from_checkpoint(checkpoint_path, device or "cpu")
        elif device is None or torch.empty(0, device=device).device == checkpoint_path.device:  # resolves "cuda"
            self.model = checkpoint_path
        else:
            self.model = copy.deepcopy(checkpoint_path).to(device)
        self.decision = None if decision is None else read_operating_point(decision, self.model.network)
        provenance = self.model.provenance
        pipeline = Pipeline.from_description(self.model.image_size, provenance.eval_transforms)
        self.pipeline = pipeline.with_decoding(provenance.resize_mode, provenance.bit_depth)

    def prepare(self, image: str | Path | Image.Image) -> Tensor:
        """Return the network's input for one image: uint8, shaped (1, 3, height, width)."""
        if isinstance(image, Image.Image):
            pixels = convert_to_pixels(image, self.pipeline.size, self.pipeline.bit_depth)
        else:
            pixels = decode_image(DataFile(str(image)), self.pipeline.size, self.pipeline.bit_depth)
        return stack_images([self.pipeline(pixels)])

    @torch.no_grad()
    def _predict_probabilities(self, image: str | Path | Image.Image) -> Tensor:
        self.model.check_no_transfer_hooks()
        modes = {module: module.training for module in self.model.modules()}
        try:
            return self.model.eval().predict_step({"inputs": self.prepare(image).to(self.model.device)}, 0)
        finally:
            for module, is_training in modes.items():
                module.training = is_training

    def classify(self, image: str | Path | Image.Image, balanced: bool = False) -> dict[str, float]:
        """Return each class's probability; with ``balanced``, as if all classes were equally common."""
        if balanced and self.decision:
            raise InputError("balanced=True cannot be combined with a decision: it would undo the calibration")
        probabilities = self._predict_probabilities(image)
        if balanced:
            probabilities = self.model.task.balance_probabilities(probabilities, self.model.class_prior)
        if self.decision:
            probabilities = self.decision.calibrate_probabilities(probabilities)
        return dict(zip(self.model.classes, probabilities[0].tolist(), strict=True))

    def refer(self, image: str | Path | Image.Image) -> bool:
        """Return whether the image reaches the decision's threshold."""
        if self.decision is None:
            raise InputError("refer needs a decision: Predictor(checkpoint, decision='RUN/decision.json')")
        return bool(self.decision(self._predict_probabilities(image))[1].item())
