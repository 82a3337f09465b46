"""Train a good classifier on a folder of photos, with nothing to tune."""

import argparse
import dataclasses
import signal
import time
from typing import NoReturn

from cvfinetune.cli._shared import Parser


def main(argv: list[str]) -> None:
    started = time.monotonic()
    args = _parser().read(argv)
    from cvfinetune.auto._fit import Stopped, run
    from cvfinetune.auto._request import Request
    from cvfinetune.training.extensions._signals import SIGNALS
    from cvfinetune.training.extensions._snapshot import EXIT_INTERRUPTED

    def stop(*_: object) -> NoReturn:
        raise Stopped(EXIT_INTERRUPTED)  # training has a handler of its own

    machine = {name: value for name, value in vars(args).items() if name != "debug"}
    request = Request(**{f.name: machine.pop(f.name) for f in dataclasses.fields(Request)})
    handlers = {number: signal.signal(number, stop) for number in SIGNALS}
    try:
        run(request, machine, started)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _parser() -> Parser:
    parser = Parser("fit", __doc__)

    def switch(group: argparse._ArgumentGroup, flag: str, text: str) -> None:
        group.add_argument(flag, action="store_true", default=None, help=text)

    parser.add_argument("photos", help="class folders, train/ and val/, or a CSV of path and label")
    parser.add_columns()
    data = parser.add_argument_group("photos")
    data.add_argument("--test", metavar="PATH", help="class folders or a CSV that is only scored")
    data.add_argument("--group", metavar="COLUMN", help="in a CSV: equal values stay on one side")
    data.add_argument("--val_fraction", metavar="F", help="the share held out (default: 0.15)")
    switch(data, "--skip_bad_images", "leave out unreadable ones")

    recipe = parser.add_argument_group("recipe")
    recipe.add_argument("--minutes", metavar="M", help="a time budget")
    recipe.add_argument("--model_type", "-mt", help="default: facebook/dinov2-small")
    recipe.add_argument("--weights", metavar="PATH", help="for the backbone, in place of the hub's")
    recipe.add_argument("--input_size", metavar="SIDE", help="default: the weights' own")
    recipe.add_argument(
        "--framing",
        choices=("crop", "pad", "squash"),
        help="pad and squash keep the edges of wide photos (default: the weights' own)",
    )
    switch(recipe, "--only_head", "leave the whole backbone frozen")
    recipe.add_argument("--seed", help="of the split and of training (default: 0)")

    machine = parser.add_argument_group("machine and output")
    machine.add_argument("--gpu", "-g", type=int, default=-1, metavar="ID", help="default: the CPU")
    machine.add_argument(
        "--precision",
        choices=("fp32", "tf32", "mixed", "bf16"),
        help="default: mixed on a GPU and bf16 on a CPU, where they are faster",
    )
    switch(machine, "--deterministic", "only GPU algorithms that repeat to the bit")
    switch(machine, "--no_graph", "launch each GPU step anew, and replay no CUDA graph")
    machine.add_argument("--output", "-o", help="the run's folder (default: .out)")
    switch(machine, "--overwrite", "replace a run in that folder")
    machine.add_argument(
        "--resume", nargs="?", const="", metavar="auto", help="go on; auto also starts afresh"
    )
    switch(machine, "--no_progress", "no progress bar")
    return parser
