"""The `cvfinetune` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import cvfinetune

__all__ = ["main"]

# Each is a module here with a `main(argv)`, imported only when it runs.
_COMMANDS = {
    "fit": "train a good classifier on a folder of photos, with nothing to tune",
    "train": "fine-tune a model on photos, with a recipe of your own",
    "lr-find": "plot loss against rate for a train command, and suggest a rate",
    "sweep": "run train for every combination of some options, and for folds",
    "compare": "put runs and sweeps side by side, with their noise",
    "predict": "name the likeliest classes of photos",
    "evaluate": "score a model on labelled photos, and write a report",
    "export": "write a model as ONNX",
    "check": "find unreadable files, duplicates, and tiny or empty classes",
    "models": "list the families of backbones, each with one to start from",
    "cache": "show or clear the feature cache",
    "doctor": "show versions, devices and back ends, and check the kernels",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command, such as `main(["predict", "run", "photos"])`. By default, the process's."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser("cvfinetune", description="Fine-tune image classifiers.")
    parser.add_argument("--version", action="version", version=cvfinetune.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    command = parser.parse_args(argv[:1]).command
    try:
        importlib.import_module(f"{__name__}._{command.replace('-', '_')}").main(argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        sys.exit(1)
