"""The error that stands for a user's mistake, and how it ends a program."""

import difflib
import re
import sys
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import NoReturn

__all__ = ["UserError"]


class UserError(ValueError):
    """A mistake in a flag, a file or an argument. The message names it and says what to do.

    Left uncaught, it ends the program with its message and status 1, and no traceback.
    """

    show_traceback = False  # --debug turns it on


def nearest(name: object, valid: Iterable[object]) -> str:
    """A sentence that offers the closest valid name, or else lists some."""
    by_folded = {str(choice).casefold(): str(choice) for choice in valid}
    for match in difflib.get_close_matches(str(name).casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[match]!r}?"
    return f"Choose from: {first_few(by_folded.values(), 12)}." if by_folded else "There are none."


def first_few(items: Iterable[object], limit: int = 5) -> str:
    """The first items, separated by commas, and the count of the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def counted(number: int, plural: str) -> str:
    """As in "1,200 classes" and "1 class"."""
    return f"{number:,} {re.sub('(?<=ss)es$|s$', '', plural) if number == 1 else plural}"


def left_out(module: str, names: str, advice: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`, which says what to use in place of these names of 0.12."""

    def refuse(name: str) -> NoReturn:
        if name in names.split():
            raise ImportError(f"{module}.{name} is left out since cvfinetune 1.0. {advice}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse


def _report_uncaught(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    if isinstance(error, UserError) and not error.show_traceback:
        print(f"error: {error}", file=sys.stderr)
    else:
        _previous_excepthook(kind, error, traceback)


# Users' scripts have no try block around our calls, so the hook is the only place to do this.
_previous_excepthook = sys.excepthook
sys.excepthook = _report_uncaught
