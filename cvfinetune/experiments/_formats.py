"""A table of text for the terminal, Markdown and LaTeX. Whatever a cell holds stays text."""

import re
import textwrap
from collections.abc import Callable
from typing import NamedTuple

_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # After the \\ of the row above, these two would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
}
# An underscore inside a word, as in most options' names, is plain text already.
_MARKDOWN = r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])"
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class Column(NamedTuple):
    title: str
    cells: list[str]
    is_number: bool = False


class Table(NamedTuple):
    columns: list[Column]
    best: list[bool]  # for each row
    notes: list[str]

    def lines(self, escape: Callable[[str], str], bold: str = "%s") -> list[list[str]]:
        """The titles, and then each row."""
        rows = [
            [(bold if best and c.is_number else "%s") % escape(c.cells[n]) for c in self.columns]
            for n, best in enumerate(self.best)
        ]
        return [[escape(column.title) for column in self.columns], *rows]


def printable(text: str) -> str:
    """Line breaks, control characters and the stray bytes of a file's name are spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain(table: Table) -> str:
    lines = table.lines(str)
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    aligned = [
        "  ".join(
            cell.rjust(width) if column.is_number else cell.ljust(width)
            for cell, width, column in zip(line, widths, table.columns, strict=True)
        ).rstrip()
        for line in lines
    ]
    notes = [textwrap.fill(note, 100) for note in table.notes]
    return "\n".join(aligned + [""] * bool(notes) + notes)


def markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(_MARKDOWN, r"\\\g<0>", text).translate(_ENTITIES)

    titles, *rows = table.lines(escape, "**%s**")
    rule = ["--:" if column.is_number else "---" for column in table.columns]
    lines = "".join(f"| {' | '.join(line)} |\n" for line in (titles, rule, *rows))
    return lines + "".join(f"\n{escape(note)}\n" for note in table.notes)


def latex(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))  # or they make a dash

    titles, *rows = (" & ".join(line) + r" \\" for line in table.lines(escape, r"\textbf{%s}"))
    alignment = "".join("r" if column.is_number else "l" for column in table.columns)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", titles, r"\hline", *rows, r"\hline"]
    notes = [rf"\par{{\footnotesize {escape(note)}}}" for note in table.notes]
    return "\n".join([*lines, r"\end{tabular}", *notes, ""])
