"""What the commands that use a trained model have in common."""

import argparse
import re
import sys
from typing import TYPE_CHECKING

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

    def add_columns(self) -> None:
        for name in ("path", "label"):
            text = f"in a CSV: the header or number of the {name}s' column"
            self.add_argument(f"--{name}_column", metavar="COLUMN", help=text)

    def read(self, argv: list[str]) -> argparse.Namespace:
        """Parse, and send log messages to the terminal."""
        args = self.parse_intermixed_args(argv)
        from cvfinetune.options import Options  # late, as all else, so that --help is quick
        from cvfinetune.parser._messages import configure_messages

        configure_messages(Options(data="-", dataset="-", model_type="-", debug=args.debug))
        return args


def load(args: argparse.Namespace) -> "Predictor":
    from cvfinetune import inference

    return inference.load(args.model, model_type=args.model_type, gpu=args.gpu)


def show(text: str) -> None:
    """Print names from other people's files: the terminal neither chokes on them nor obeys them."""
    text = re.sub(r"[\0-\t\x0b-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
