"""Log messages and progress bars. Both go to standard error; results alone go to standard output."""

import logging
import sys
from functools import partial

from tqdm import tqdm

logger = logging.getLogger(__name__)

_PACKAGES = ("noisyderm", "datamodules", "lightning_modules", "studies")
_LOG_INTERVAL_SECONDS = 30
_LOG_LINE = "{desc}: {n:,} of {total:,} [{elapsed} elapsed, {remaining} remaining, {rate_fmt}]"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)  # above any progress bar


_HANDLER = _StderrHandler()


def configure_logging() -> None:
    """Send this project's messages of level INFO and above to standard error."""
    for package in map(logging.getLogger, _PACKAGES):
        package.setLevel(logging.INFO)
        package.addHandler(_HANDLER)
        package.propagate = False


class _LogStream:
    def write(self, text: str) -> None:
        if text.strip():
            logger.info(text.strip())


def track_progress(phase: str, total: int, unit: str) -> tqdm:
    """Create the progress display of a long phase: a bar in a terminal, and otherwise a log line every 30 seconds."""
    create_bar = partial(tqdm, desc=phase, total=total, unit=unit)
    if sys.stderr.isatty():
        return create_bar(leave=False)
    seconds = _LOG_INTERVAL_SECONDS
    return create_bar(file=_LogStream(), delay=seconds, mininterval=seconds, maxinterval=seconds, bar_format=_LOG_LINE)
