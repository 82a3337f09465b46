"""What the label cells of a table mean."""

import logging
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from cvfinetune.data._cells import Row, lines_of
from cvfinetune.errors import UserError, first_few

logger = logging.getLogger(__name__)


class LabelCells(NamedTuple):
    """The label columns of a table. Every row has a cell for each of `headers`."""

    table: Path
    headers: list[str]
    rows: list[Row]
    photos: list[str]  # for each row, the real path of its file


def one_label_each(cells: LabelCells) -> list[str]:
    """For each row its cell, or among several columns the header of the one that holds a 1."""
    table, headers, rows, photos = cells
    labels = [row.cells[0] if len(headers) == 1 else _marked(cells, row) for row in rows]
    labels = [unicodedata.normalize("NFC", label) for label in labels]
    if empty := [row for row, label in zip(rows, labels, strict=True) if not label]:
        raise UserError(f"{table}, {lines_of(empty)}: no label. Fill it in, or remove the row.")
    firsts: dict[str, tuple[int, str]] = {}
    for row, photo, label in zip(rows, photos, labels, strict=True):
        line, first = firsts.setdefault(photo, (row.line, label))
        if first != label:
            raise UserError(
                f"{table}, lines {line} and {row.line}: {Path(photo).name} is labelled both "
                f"{first!r} and {label!r}. Keep one of the rows."
            )
    _point_out_lookalikes(table, set(labels))
    return labels


def as_mark(cell: str) -> bool | None:
    """Whether a cell of a 0/1 column is set, or None if it is no such cell."""
    match = re.fullmatch(r"(1(?:[.,]0*)?|true)|0(?:[.,]0*)?|false|", cell.casefold())
    return match and bool(match[1])


def _marked(cells: LabelCells, row: Row) -> str:
    marks = list(map(as_mark, row.cells))
    where = f"{cells.table}, line {row.line}"
    if None in marks:
        raise UserError(f"{where}: {row.cells[marks.index(None)]!r:.40} is neither 0 nor 1.")
    names = [name for name, mark in zip(cells.headers, marks, strict=True) if mark]
    if len(names) > 1:
        raise UserError(
            f"{where}: the photo has several labels, {first_few(map(repr, names))}. Keep one, or "
            "choose one column with --label_column."
        )
    return names[0] if names else ""


def _point_out_lookalikes(path: Path, labels: set[str]) -> None:
    spellings = defaultdict(list)
    for label in sorted(labels):
        words = unicodedata.normalize("NFKC", label).casefold().rstrip(".").split()
        spellings[tuple(words)].append(repr(label))
    if alike := [" and ".join(group) for group in spellings.values() if len(group) > 1]:
        logger.warning("%s: these count as different classes: %s.", path, first_few(alike))
