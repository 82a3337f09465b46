"""Name the likeliest classes of photos."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from cvfinetune.cli._shared import Parser, load, show
from cvfinetune.errors import UserError, first_few

_logger = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    parser = Parser("predict", __doc__)
    parser.add_model()
    parser.add_argument("photos", nargs="+", help="files, and folders to search at any depth")
    parser.add_argument("--top", type=int, default=1, metavar="K", help="classes for each photo")
    parser.add_argument("--csv", metavar="FILE", help="also write path, rank, label, probability")
    parser.add_argument(
        "--min_confidence", type=float, metavar="P", help="mark photos below it as unsure"
    )
    args = parser.read(argv)
    marks = args.min_confidence is not None
    if marks and not 0 <= args.min_confidence <= 1:
        parser.error("--min_confidence must be from 0 to 1")
    if args.top < 1:
        parser.error("--top must be at least 1")
    if missing := [path for path in args.photos if not os.path.lexists(os.path.expanduser(path))]:
        raise UserError(f"There is no such file or folder: {first_few(missing)}.")
    from cvfinetune.data import csv_rows, find_images

    found = done = 0

    def paths() -> Iterator[str]:
        nonlocal found
        for path in itertools.chain.from_iterable(map(find_images, args.photos)):
            found += 1
            yield path

    model = load(args)
    predictions = model.stream(
        paths(), args.top, skip_bad=True, min_confidence=args.min_confidence or 0
    )
    if (first := next(predictions, None)) is None:  # before an earlier CSV is overwritten
        raise UserError(f"There are no readable images in {first_few(args.photos)}.")
    width = min(max(map(len, ["label", *model.class_names])), 40)
    with contextlib.ExitStack() as stack:
        header = ("path", "rank", "label", "probability", *["status"] * marks)
        write = args.csv and stack.enter_context(csv_rows(Path(args.csv).expanduser(), *header))
        show(f"rank  probability  {'status  ' * marks}{'label':{width}}  path")
        for prediction in itertools.chain([first], predictions):
            done += 1
            status = ["unsure" if prediction.unsure else "sure"] * marks
            mark = "".join(f"{word:8}" for word in status)
            ranked = zip(prediction.labels, prediction.probabilities, strict=True)
            for rank, (label, probability) in enumerate(ranked, 1):
                show(f"{rank:4}  {probability:11.4f}  {mark}{label:{width}}  {prediction.path}")
                if write:
                    write(prediction.path, rank, label, probability, *status)
    if done < found:
        _logger.warning("%d of %d images could not be read.", found - done, found)
