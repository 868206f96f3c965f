"""Train image classifiers on labels that are partly wrong."""

import argparse
import atexit
import gc
import importlib
import os
import signal
import sys
import tomllib
from collections.abc import Callable, Sequence
from importlib.resources import files

from noisyderm.errors import InputError

# A command's module is imported only when it runs, because torch takes seconds to import.
COMMANDS = tomllib.loads(files("studies").joinpath("commands.toml").read_text(encoding="utf-8"))


def _import_command(module: str, function: str) -> Callable[[Sequence[str]], None]:
    """Import a command, and exempt the libraries' million long-lived objects from garbage collection."""
    is_imported = module in sys.modules
    gc.disable()
    try:
        return getattr(importlib.import_module(module), function)
    finally:
        if not is_imported:
            gc.freeze()
            atexit.register(gc.unfreeze)  # otherwise triton's bindings are never freed, and nanobind reports leaks
        gc.enable()


def _is_user_error(error: Exception) -> bool:
    """Return whether the cause is invalid input, the file system or a diverged run. Any other error is a bug."""
    if isinstance(error, InputError | OSError | FloatingPointError):
        return True
    losses = sys.modules.get("losses.base")  # importing it would import torch
    return losses is not None and isinstance(error, losses.LossInputError)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser("noisyderm", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.epilog = "commands:\n" + "\n".join(f"  {name:<11}{entry['summary']}" for name, entry in COMMANDS.items())
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="COMMAND --help lists its options")
    module, function = COMMANDS[parser.parse_args(arguments[:1]).command]["entry_point"].split(":")
    # Busy-waiting threads starve the working ones on a shared machine. torch reads this when it is imported.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    sys.path.append(os.getcwd())  # for the user's classes; last, so that their losses.py cannot shadow the package
    from noisyderm.io.progress import configure_logging  # not for --help

    configure_logging()
    try:
        _import_command(module, function)(arguments[1:])
    except Exception as error:
        if os.environ.get("NOISYDERM_TRACEBACK") or not _is_user_error(error):
            raise
        sys.exit(f"noisyderm: error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except SystemExit as stop:
        if type(stop) is not SystemExit:  # Lightning's SIGTERMException, whose status is 0
            sys.exit(128 + signal.SIGTERM)
        raise


if __name__ == "__main__":
    main()
