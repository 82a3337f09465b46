"""Say what a model sees in photos: their class, their labels or their numbers."""

import contextlib
import itertools
import logging
import os
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from cvfinetune.cli._shared import Parser, load, show
from cvfinetune.errors import UserError, first_few

_logger = logging.getLogger(__name__)
_HEADERS = "path,rank,", "path,label,probability,present", "path,target,value"


class _Usual(int):
    """A default that can be told from a given value."""


def main(argv: list[str]) -> None:
    parser = Parser("predict", __doc__)
    parser.add_model()
    parser.add_precision()
    parser.add_argument("photos", nargs="+", help="files, and folders to search at any depth")
    parser.add_argument(
        "--top",
        type=int,
        default=_Usual(1),
        metavar="K",
        help="for each photo (default: one class, or all labels)",
    )
    parser.add_argument("--csv", metavar="FILE", help="also write the table to this file")
    parser.add_argument(
        "--min_confidence", type=float, metavar="P", help="mark photos below it as unsure"
    )
    parser.add_overwrite()
    args = parser.read(argv)
    marks = args.min_confidence is not None
    if marks and not 0 <= args.min_confidence <= 1:
        parser.error("--min_confidence must be from 0 to 1")
    if args.top is not None and args.top < 1:
        parser.error("--top must be at least 1")
    if missing := [path for path in args.photos if not os.path.lexists(os.path.expanduser(path))]:
        raise UserError(f"There is no such file or folder: {first_few(missing)}.")
    from cvfinetune._storage import Outputs, csv_rows, unedited
    from cvfinetune.data import find_images

    model = load(args)
    model.model.task.check_options(["min_confidence"] * marks)
    paths = list(itertools.chain.from_iterable(map(find_images, args.photos)))
    columns, table = (*model.model.task.columns, *["status"] * marks), Path(args.csv or "")
    if args.csv:
        kinds = {(table := table.expanduser()): unedited(*_HEADERS)}
        Outputs(kinds, args.overwrite, "--csv").check([*model.files(), *paths])
    predictions = model.stream(
        paths,
        None if isinstance(args.top, _Usual) else args.top,
        skip_bad=True,
        min_confidence=args.min_confidence or 0,
    )
    if (first := next(predictions, None)) is None:
        raise UserError(f"There are no readable images in {first_few(args.photos)}.")
    done, console = 0, _Console(columns, model.class_names, is_alone=not args.csv)
    with contextlib.ExitStack() as stack:
        write = args.csv and stack.enter_context(csv_rows(table, "path", *columns))
        console.show(columns, "path")
        for prediction in itertools.chain([first], predictions):
            done += 1
            status = ["unsure" if prediction.unsure else "sure"] if marks else []
            for row in prediction.rows():
                console.show([*row, *status], prediction.path)
                if write:
                    write(prediction.path, *row, *status)
    if done < len(paths):
        _logger.warning("%d of %d images could not be read.", len(paths) - done, len(paths))
    if console.failure:
        raise console.failure


class _Console:
    """The table, with the names last. Unless it `is_alone`, a failure waits for the CSV."""

    def __init__(self, columns: Sequence[str], names: Sequence[str], is_alone: bool) -> None:
        self._columns, self._is_alone = columns, is_alone
        self._name_width = min(max(map(len, ["target", *names])), 40)
        self.failure: OSError | None = None

    def show(self, row: Sequence[Any], path: str) -> None:
        cells = {}
        for column, cell in zip(self._columns, row, strict=True):
            if column in ("label", "target"):
                name = f"{cell:{self._name_width}}"
            elif isinstance(cell, float | Decimal):
                cells[column] = (
                    f"{cell:11.4f}" if column == "probability" else f"{float(cell):11.6g}"
                )
            elif column in ("value", "low", "high"):
                cells[column] = f"{cell or '-':>11}"
            else:
                cells[column] = f"{cell:{len(column)}}"
        try:
            if not self.failure:
                show("  ".join([*cells.values(), name, path]))
        except OSError as error:
            if self._is_alone:
                raise
            self.failure = error
