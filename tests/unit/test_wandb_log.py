"""What is removed from the config before a logger receives it."""

from unittest.mock import Mock

import numpy as np
import pytest
from support import TINY

from noisyderm.statistics.matrices import encode_matrix
from studies.runs.experiment import Experiment
from studies.runs.wandb_log import RunLogger, build_logged_config, remove_paths


@pytest.mark.parametrize("text", ["/a/b c", "~/a", r"C:\a", r"\\host\a", "s3://a/b", "../a"])
def test_remove_paths_handles_every_path_form(text):
    assert remove_paths({"a": [text], "b": "val/loss"}) == {"a": ["(path)"], "b": "val/loss"}


def test_logged_config_omits_other_loggers_credentials():
    logger = "--trainer.logger={class_path: CometLogger, init_args: {api_key: secret}}"
    config = Experiment(["--config", str(TINY), logger, "--model.pretrained=secret.pt"]).dump_config()
    assert "secret" in str(config["trainer"]) and "secret" not in str(build_logged_config(config))


@pytest.mark.parametrize(("class_count", "row_count"), [(3, 9), (300, 300)])
def test_confusion_table_omits_zeros_above_256_classes(class_count, row_count):
    logger = Mock()
    RunLogger.log_confusion(
        logger, encode_matrix(2 * np.eye(class_count, dtype=int)), list(map(str, range(class_count)))
    )
    rows = logger.log_table.call_args.args[2]
    assert len(rows) == row_count and rows[-1] == [str(class_count - 1), str(class_count - 1), 2]
