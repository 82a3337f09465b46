"""Tables of photos: CSV files as spreadsheets save them, and cells that stay text in one."""

import contextlib
import csv
import io
import itertools
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from cvfinetune._text import read_text
from cvfinetune.data._annotations import Photo, file_in
from cvfinetune.data._folders import is_image
from cvfinetune.errors import UserError, first_few

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 100  # by which the delimiter and the columns are told
_PATH_HEADERS = re.compile(r"(image|img|photo|picture|file|path)(file)?(path|name)?s?")
_LABEL_HEADERS = re.compile(r"(label|class|category|target)(label|name)?s?")
_FORMULA = r"'*\s*[=+\-@]"


class _Row(NamedTuple):
    line: int
    cells: list[str]  # the last one is not empty

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def as_text_cell(text: str) -> str:
    """The text, behind an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{text}" if re.match(_FORMULA, text) else text


@contextlib.contextmanager
def csv_rows(path: Path, *header: str) -> Iterator[Callable[..., None]]:
    """Yields a function that writes its arguments as a row. Text never becomes a formula."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    with file:
        writer = csv.writer(file)
        writer.writerow(header)
        yield lambda *cells: writer.writerow(map(_cell, cells))


def write_photos(path: Path, photos: list[Photo]) -> None:
    """A table that leads to the same files from any folder."""
    with csv_rows(path, "path", "label") as write:
        for photo in photos:
            write(str(photo.path.absolute()), photo.label)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.8f}"
    return as_text_cell(value) if isinstance(value, str) else value


def read_table(
    path: Path,
    path_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
) -> list[Photo]:
    """A column is chosen by its header, or by its number from 1."""
    table = _Table(path)
    paths = table.column(path_column, "--path_column", table.path_columns())
    groups = None if group_column is None else table.column(group_column, "--group", [])
    labels = table.column(label_column, "--label_column", table.label_columns(paths, groups))
    if paths == labels:
        raise UserError(f"{path}: --path_column and --label_column name the same column.")
    for column, name in ((paths, "path"), (labels, "label")):
        if empty := [row.line for row in table.rows if not row.at(column)]:
            raise UserError(f"{path}, {_lines(empty)}: no {name}. Fill it in, or remove the row.")
    strays = (row for row in table.rows if not is_image(row.at(paths)))
    if stray := next(
        (row for row in strays if not os.path.isfile(table.file(row.at(paths)))), None
    ):
        raise UserError(
            f"{path}, line {stray.line}: {stray.at(paths)!r:.60} is no image file. Correct it, or "
            "remove the row."
        )
    if groups is not None and (empty := [row.line for row in table.rows if not row.at(groups)]):
        logger.warning("%s, %s: no --group, so each such photo is its own.", path, _lines(empty))
    header = table.header.at(labels)
    if header and label_column is None and not _is_named(header, _LABEL_HEADERS):
        logger.info("%s: taking the column %r for the labels.", path, header)

    photos: dict[str, tuple[int, Photo]] = {}
    repeated = []
    for row in table.rows:
        label = unicodedata.normalize("NFC", row.at(labels))
        group = "" if groups is None else unicodedata.normalize("NFC", row.at(groups))
        photo = Photo(table.file(row.at(paths)), label, group)
        line, first = photos.setdefault(os.path.realpath(photo.path), (row.line, photo))
        if first.label != label:
            raise UserError(
                f"{path}, lines {line} and {row.line}: {row.at(paths)} is labelled both "
                f"{first.label!r} and {label!r}. Keep one of the rows."
            )
        if first is not photo:
            repeated.append(row.line)
    if repeated:
        logger.warning(
            "%s, %s: the photo is listed before. It counts once.", path, _lines(repeated)
        )
    _point_out_lookalikes(path, {photo.label for _, photo in photos.values()})
    return [photo for _, photo in photos.values()]


def _point_out_lookalikes(path: Path, labels: set[str]) -> None:
    spellings = defaultdict(list)
    for label in sorted(labels):
        words = unicodedata.normalize("NFKC", label).casefold().rstrip(".").split()
        spellings[tuple(words)].append(repr(label))
    if alike := [" and ".join(group) for group in spellings.values() if len(group) > 1]:
        logger.warning("%s: these count as different classes: %s.", path, first_few(alike))


class _Table:
    """Title rows, then perhaps a header, then the rows of photos."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path)
        delimiter = max(_DELIMITERS, key=lambda delimiter: self._fit(text, delimiter))
        rows = list(self._parse(text, delimiter))
        first = next((n for n, row in enumerate(rows) if self._lists_photo(row)), len(rows))
        above = rows[:first]
        headers = [row for row in above if _is_header(row)]
        if first == len(rows) and not (headers and _has_image(rows[-1])):
            raise UserError(
                f"{path} has no row with both an image file and a label, such as: cat/1.jpg,cat"
            )
        headers = headers or [row for row in above[-1:] if _may_be_header(row, rows[first:])]
        self.header = headers[-1] if headers else _Row(0, [])
        data = (row for row in rows if _has_image(row) or _is_like(row, rows[first:]))
        start = self.header.line or next(data).line - 1
        if titles := [row.line for row in above if row.line <= start and row != self.header]:
            logger.info("%s, %s: taken for a title.", path, _lines(titles))
        # Files that were joined repeat their header.
        self.rows = [row for row in rows if row.line > start and row.cells != self.header.cells]
        self.width = max(len(row.cells) for row in (self.header, *self.rows))
        self._refuse_torn_rows(delimiter)

    def file(self, cell: str) -> Path:
        return file_in(self.path.parent, cell.replace("\\", "/"))

    def path_columns(self) -> list[int]:
        sample = self.rows[:_SAMPLE_ROWS]
        columns = [c for c in range(self.width) if any(is_image(r.at(c)) for r in sample)]
        found = [c for c in columns if any(self._exists(row.at(c)) for row in sample)] or columns
        return self._headed(found, _PATH_HEADERS) or found

    def label_columns(self, *taken: int | None) -> list[int]:
        others = [column for column in range(self.width) if column not in taken]
        filled = [c for c in others if any(row.at(c) for row in self.rows)]
        named = [c for c in filled if self.header.at(c)]  # pandas writes an index with no name
        return self._headed(others, _LABEL_HEADERS) or named or filled

    def column(self, choice: str | None, flag: str, candidates: list[int]) -> int:
        columns = range(self.width)
        if choice is not None:
            by_name = [c for c in columns if self.header.at(c).casefold() == choice.casefold()]
            candidates = by_name or [c for c in columns if str(c + 1) == choice]
        if len(candidates) == 1:
            return candidates[0]
        what = flag.removeprefix("--").replace("_", " ")
        problem = f"cannot tell the {what}" if choice is None else f"{choice!r} is not one column"
        example = self.header if self.header.cells else self.rows[0]
        listed = first_few((f"{c + 1} {example.at(c)!r:.40}" for c in columns), 20)
        raise UserError(
            f"{self.path}: {problem}. The columns are: {listed}. Choose one with {flag}, by its "
            "header or number."
        )

    def _headed(self, columns: list[int], names: re.Pattern[str]) -> list[int]:
        return [column for column in columns if _is_named(self.header.at(column), names)]

    def _exists(self, cell: str) -> bool:
        return is_image(cell) and os.path.isfile(self.file(cell))

    @staticmethod
    def _lists_photo(row: _Row) -> bool:
        return _has_image(row) and len(row.cells) > 1

    def _fit(self, text: str, delimiter: str) -> tuple[int, int, int]:
        """Labels, paths and titles may hold the other delimiters, so the files decide."""
        try:
            rows = list(itertools.islice(self._parse(text, delimiter), _SAMPLE_ROWS))
        except UserError:
            return 0, 0, 0
        listing = [row for row in rows if self._lists_photo(row)]
        existing = sum(any(map(self._exists, row.cells)) for row in listing)
        return existing, sum(map(_is_header, rows)), len(listing)

    def _parse(self, text: str, delimiter: str) -> Iterator[_Row]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        line = 1
        try:
            for record in reader:
                cells = [_cleaned(cell) for cell in record]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield _Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{self.path}, line {line}: {error}. Check its quotes.") from error

    def _refuse_torn_rows(self, delimiter: str) -> None:
        for row in self.rows:
            if self.header.cells and len(row.cells) > len(self.header.cells):
                raise UserError(
                    f"{self.path}, line {row.line}: {len(row.cells)} cells under a header of "
                    f"{len(self.header.cells)}. Put quotes around a cell that holds {delimiter!r}."
                )
            later_lines = [line for cell in row.cells for line in cell.split("\n")[1:]]
            if any(self._lists_photo(_Row(0, line.split(delimiter))) for line in later_lines):
                raise UserError(f"{self.path}, line {row.line}: a quote is not closed.")


def _cleaned(cell: str) -> str:
    cell = cell.strip().strip("\ufeff\u200b").strip()
    if cell[:1] == cell[-1:] == '"' and is_image(cell[1:-1]):  # Windows' "Copy as path"
        return cell[1:-1]
    return cell[1:] if re.match(f"'{_FORMULA}", cell) else cell


def _has_image(row: _Row) -> bool:
    return any(map(is_image, row.cells))


def _is_named(cell: str, names: re.Pattern[str]) -> bool:
    return bool(names.fullmatch(re.sub(r"[\W_]", "", cell.casefold())))


def _is_header(row: _Row) -> bool:
    kinds = (_PATH_HEADERS, _LABEL_HEADERS)
    named = any(_is_named(cell, names) for cell in row.cells for names in kinds)
    return named and len(row.cells) > 1 and not _has_image(row)


def _may_be_header(row: _Row, below: list[_Row]) -> bool:
    return len(row.cells) >= len(below[0].cells) and not (_has_image(row) or _is_like(row, below))


def _is_like(row: _Row, others: list[_Row]) -> bool:
    """Whether it shares a value with them, as a row of data does whose file is mistyped."""
    cells = [(n, cell) for n, cell in enumerate(row.cells) if cell]
    return any(other.at(n) == cell for other in others if _has_image(other) for n, cell in cells)


def _lines(numbers: list[int]) -> str:
    return f"line{'s' * (len(numbers) > 1)} {first_few(numbers)}"
