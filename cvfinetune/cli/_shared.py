"""What the commands that use a trained model have in common."""

import argparse
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from cvfinetune.options import FLAGS, Flag

if TYPE_CHECKING:
    from cvfinetune.inference import Predictor


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"cvfinetune {command}", description=description)
        self.add_argument("--debug", action="store_true", help="tracebacks and debug messages")

    def add_model(self, gpu: bool = True) -> None:
        self.add_argument("model", help="a run folder, a weights file or a hub id")
        self.add_argument("--model_type", "-mt", help="for a file that does not name its model")
        self.set_defaults(gpu=-1)
        if gpu:
            self.add_argument("--gpu", "-g", type=int, metavar="ID", help="default: the CPU")

    def add_flags(self, flags: Mapping[str, Flag]) -> None:
        titles = dict.fromkeys(flag.group for flag in flags.values())
        groups = {title: self.add_argument_group(title) for title in titles}
        for name, flag in flags.items():
            names, details = flag.argument(name)
            groups[flag.group].add_argument(*names, **details)

    def add_columns(self) -> None:
        self.add_flags({name: FLAGS[name] for name in ("path_column", "label_column")})

    def read(self, argv: list[str]) -> argparse.Namespace:
        """Parse, and send log messages to the terminal."""
        args = self.parse_intermixed_args(argv)
        from cvfinetune.parser import configure_messages  # late, so that --help is quick

        configure_messages(args.debug)
        return args


def load(args: argparse.Namespace) -> "Predictor":
    from cvfinetune import inference

    return inference.load(args.model, model_type=args.model_type, gpu=args.gpu)


def show(text: str) -> None:
    """Print names from other people's files: the terminal neither chokes on them nor obeys them."""
    text = re.sub(r"[\0-\t\x0b-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
