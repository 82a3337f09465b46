"""Targets as a table has them, and as a task has read them."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cvfinetune.errors import UserError

Values = tuple[tuple[str, float], ...]
"""A number for each name. A name that is left out has 0."""

Target = str | Values


class LabelRow(NamedTuple):
    """What one row of a table says of a photo.

    Attributes:
        where: The file and line, for messages.
        cells: The text in each label column, by its header.
        is_folder: Whether the one cell is the name of the photo's folder, and no table's.
    """

    where: str
    cells: Mapping[str, str]
    is_folder: bool = False

    def marked(self, columns: Iterable[str] | None = None) -> list[str]:
        """Of columns that hold 0 or 1, by default all, the headers of those with a 1."""
        marks = {name: as_mark(self.cells[name]) for name in columns or self.cells}
        for name in (name for name, mark in marks.items() if mark is None):
            raise UserError(
                f"{self.where}: {self.cells[name]!r:.40}, in the column {name!r}, is neither 0 nor 1."
            )
        return [name for name, mark in marks.items() if mark]


def as_mark(cell: str) -> bool | None:
    """Whether a cell of a 0/1 column is set, or None if it is no such cell."""
    match = re.fullmatch(r"(1(?:[.,]0*)?|true|yes)|0(?:[.,]0*)?|false|no|", cell.casefold())
    return match and bool(match[1])


def names_in(target: Target) -> Iterable[str]:
    return (target,) if isinstance(target, str) else (name for name, _ in target)
