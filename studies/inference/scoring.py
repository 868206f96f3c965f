"""``validate`` and ``test``."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from lightning_modules.checkpoints import read_checkpoint
from noisyderm.io.outputs import check_replaceable
from noisyderm.io.records import write_json
from noisyderm.statistics.metrics import Scores
from studies.arguments import CommandParser
from studies.inference.external_dataset import score_external_dataset
from studies.inference.running import CONFIG_HELP
from studies.runs.restore import restore_run
from studies.runs.results.formatting import format_scores


def _create_parser(command: str) -> CommandParser:
    description = "Score a checkpoint. --data.root moves the data; --trainer.devices N uses N devices."
    parser = CommandParser(command, description)
    parser.add_argument("--ckpt_path", required=True, help="the checkpoint")
    parser.add_argument("--out", type=Path, help="write all scores to this JSON file")
    return parser


def _score_run_split(command: str, path: str, overrides: Sequence[str]) -> Scores | None:
    split = "val" if command == "validate" else "test"
    experiment, model, data = restore_run(read_checkpoint(path), path, overrides, command, split)
    trainer = experiment.build_trainer()
    getattr(trainer, command)(model, datamodule=data, verbose=False)
    if not trainer.is_global_zero:
        return None
    title = f"{command}, {len(model.evaluation.probabilities):,} images"
    print(format_scores({title: model.evaluation.scores}, type(model.task)))
    return model.evaluation.scores


def _score_checkpoint(command: str, options: Namespace, overrides: Sequence[str]) -> None:
    if options.out:  # it may replace earlier scores, and nothing else
        check_replaceable(options.out, {"auroc", "auroc_micro", "loss", "recall"})
    if command == "test" and options.images:
        scores = score_external_dataset(read_checkpoint(options.ckpt_path), options, overrides)
    else:
        scores = _score_run_split(command, options.ckpt_path, overrides)
    if scores and options.out:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        write_json(scores, options.out)


def run_validate(arguments: Sequence[str]) -> None:
    _score_checkpoint("validate", *_create_parser("validate").parse_known_args(arguments))


def run_test(arguments: Sequence[str]) -> None:
    parser = _create_parser("test")
    parser.add_argument("--images", type=Path, help="an external data set, with --table or a subdirectory a class")
    parser.add_argument("--table", type=Path, help="its labels; --data.label_column and the like name the columns")
    parser.add_argument("--rename", nargs="+", default=[], metavar="OLD=NEW", help="its classes; OLD= excludes one")
    parser.add_argument("--decision", type=Path, help="from calibrate: also score its threshold on that data set")
    parser.add_argument("-c", "--config", help=CONFIG_HELP)
    options, overrides = parser.parse_known_args(arguments)
    if not options.images and (options.table or options.rename or options.decision):
        parser.error("--table, --rename and --decision require --images, the directory of an external data set")
    trusted = ["--config", options.config] if options.config and not options.images else []
    _score_checkpoint("test", options, [*trusted, *overrides])
