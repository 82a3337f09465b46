"""Targets as a table has them, and as a task has read them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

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


def names_in(target: Target) -> Iterable[str]:
    return (target,) if isinstance(target, str) else (name for name, _ in target)
