"""``export``: save a checkpoint as one ONNX file; or, with --out NAME.ckpt, as a self-contained checkpoint."""

import json
import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_modules.checkpoints import get_frozen_state, has_backbone, read_checkpoint
from noisyderm.errors import InputError
from noisyderm.io.outputs import reserve_new_file
from noisyderm.io.storage import write_atomically
from studies.inference.running import create_inference_parser, load_model
from studies.prediction import Predictor
from studies.runs.stored.backbones import embed_backbone
from studies.runs.stored.checkpointing import write_checkpoint

logger = logging.getLogger(__name__)


class _ExportedModel(nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.model = predictor.model
        self.decision = predictor.decision

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        probabilities = self.model.predict_step({"inputs": images}, 0)
        return self.decision(probabilities) if self.decision else (probabilities,)


def _export_checkpoint(source: str, output_path: Path, config: str | None) -> None:
    checkpoint = read_checkpoint(source)
    if not has_backbone(checkpoint):  # of an unfinished run
        embed_backbone(checkpoint, get_frozen_state(load_model(checkpoint, config, "export")))
    write_checkpoint(checkpoint, output_path)
    logger.info(f"Wrote {output_path}, which needs no other file")


def _clear_metadata(message: Any) -> None:
    """Clear the annotations of an ONNX message at any depth: the exporter's stack traces hold local file paths."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                _clear_metadata(child)


def _export_onnx(predictor: Predictor, output_path: Path) -> None:
    if transforms := predictor.pipeline.describe():
        raise InputError(f"ONNX cannot hold this run's eval_transforms, so its inputs would differ: {transforms}")
    model = predictor.model
    model.check_no_transfer_hooks()
    metadata = {"classes": json.dumps(model.classes), "task": model.task.name}
    metadata["resize_mode"] = model.provenance.resize_mode
    metadata["bit_depth"] = json.dumps(model.provenance.bit_depth)
    metadata["class_prior"] = json.dumps(model.class_prior.tolist())
    if predictor.decision:
        metadata["decision"] = json.dumps(predictor.decision.model_dump(exclude={"format_version"}))
    height, width = predictor.pipeline.size
    program: Any = torch.onnx.export(
        _ExportedModel(predictor).to(memory_format=torch.contiguous_format).eval(),  # type: ignore[call-overload]
        (torch.zeros(2, 3, height, width, dtype=torch.uint8),),
        input_names=["images"],
        output_names=["probabilities", "refer"] if predictor.decision else ["probabilities"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    exported = program.model_proto
    _clear_metadata(exported)
    for key, value in metadata.items():
        exported.metadata_props.add(key=key, value=value)
    with write_atomically(output_path) as partial_path:
        partial_path.write_bytes(exported.SerializeToString())
    outputs = f"probabilities of {', '.join(model.classes)}" + (", and refer" if predictor.decision else "")
    logger.info(f"Wrote {output_path}: uint8 RGB (batch, 3, {height}, {width}) → {outputs}")


def main(arguments: Sequence[str]) -> None:
    options = create_inference_parser("export", __doc__, "model.onnx").parse_args(arguments)
    is_checkpoint = options.out.suffix == ".ckpt"
    if is_checkpoint and options.decision:
        raise InputError(f"--out {options.out} is a checkpoint, which holds no --decision: copy that file beside it")
    if not is_checkpoint and not find_spec("onnxscript"):
        raise InputError("Export needs the onnx extra: pip install '.[onnx]' in the noisyderm directory")
    with reserve_new_file(options.out):
        if is_checkpoint:
            _export_checkpoint(options.ckpt_path, options.out, options.config)
        else:
            model = load_model(read_checkpoint(options.ckpt_path), options.config, "export")
            _export_onnx(Predictor(model, decision=options.decision), options.out)
