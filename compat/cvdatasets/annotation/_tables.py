"""Annotation files whose lines are an id and some numbers."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from cvfinetune.data import read_text
from cvfinetune.errors import UserError, first_few


def rows_of(path: Path, widths: Collection[int], expected: str) -> Iterator[tuple[str, list[int]]]:
    """Each line's first word, and its other numbers without their fractions."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not (words := line.split()):
            continue
        try:
            values = [int(float(word)) for word in words[1:]]
        except (ValueError, OverflowError):
            values = []
        if len(values) not in widths:
            raise UserError(f"{path}, line {number}: expected {expected}, found {line!r:.60}.")
        widths = [len(values)]
        yield words[0], values


def by_image(
    path: Path, uuids: Iterable[str], widths: Collection[int], expected: str
) -> np.ndarray:
    """The numbers, of shape (images, lines of each, width)."""
    found: dict[str, list[list[int]]] = {str(uuid): [] for uuid in uuids}
    for uuid, values in rows_of(path, widths, expected):
        if uuid in found:  # a subset of a data set may keep the whole one's file
            found[uuid].append(values)
    counts = [len(rows) for rows in found.values()]
    usual = max(int(np.bincount(counts).argmax()), 1)
    if odd := [repr(uuid) for uuid, rows in found.items() if len(rows) != usual]:
        raise UserError(
            f"{path} must have the same number of lines, {usual}, for each image. It has another "
            f"for the ids {first_few(odd)}."
        )
    return np.array(list(found.values()), np.int32)
