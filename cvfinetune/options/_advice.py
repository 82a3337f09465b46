"""Messages are written with the flags of `train`. This says them in the caller's own terms."""

import contextlib
import contextvars
import functools
import inspect
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from cvfinetune.errors import UserError
from cvfinetune.options._checked import flags_of
from cvfinetune.options._definition import FLAGS
from cvfinetune.options._fit import FitOptions

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ALL = {**flags_of(FitOptions), **FLAGS}
_NAMES = {f"--{name}": name for name in [*_ALL, "top", "min_confidence"]}
_NAMES |= {flag.short: name for name, flag in _ALL.items() if flag.short}
_FLAG = re.compile(r"(?<![^\s(])(--?[a-z_]+)(?![\w/-])((?: (?:[A-Z]+|-?\d+|auto)\b)*)")
_COMMAND = re.compile(r"\b(cvfinetune|pip|mpiexec) [a-z-]+ ")
# For each option that the caller has, its keyword, or None to leave it a flag.
_spelling = contextvars.ContextVar[Mapping[str, str | None] | None]("spelling", default=None)


@contextlib.contextmanager
def advising(spelling: Mapping[str, str | None]) -> Iterator[None]:
    """Reword the errors and warnings of the block. The outermost caller's terms hold."""
    if _spelling.get() is not None:
        yield
        return
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.startswith("cvfinetune.") and isinstance(logger, logging.Logger):
            logger.addFilter(reword_record)  # once; a parent's filter would not see their records
    token = _spelling.set(spelling)
    try:
        yield
    except UserError as error:
        if len(error.args) == 1:
            error.args = (_reworded(str(error)),)
        raise
    finally:
        _spelling.reset(token)


def in_flags(flags: Iterable[str]) -> dict[str, str | None]:
    return dict.fromkeys(flag.lstrip("-") for flag in flags)


def in_keywords(names: Iterable[str]) -> dict[str, str | None]:
    return {name: name for name in names}


def advises_keywords(*more: str, **renamed: str) -> Callable[[_Function], _Function]:
    """For a function whose keywords, and `more`, are options. `renamed` maps flag to keyword."""

    def decorate(function: _Function) -> _Function:
        spelling = in_keywords([*inspect.signature(function).parameters, *more]) | renamed

        @functools.wraps(function)
        def advised(*args: Any, **kwargs: Any) -> Any:
            with advising(spelling):
                return function(*args, **kwargs)

        return cast(_Function, advised)

    return decorate


def reword_record(record: logging.LogRecord) -> bool:
    if _spelling.get() is not None and record.levelno >= logging.INFO:
        record.msg, record.args = _reworded(record.getMessage()), None
    return True


def _reworded(message: str) -> str:
    """Advice that the caller cannot follow is left out, but never the first sentence."""
    spelling = _spelling.get() or {}

    def is_foreign(text: str) -> bool:
        return any(_NAMES[f] not in spelling for f, _ in _FLAG.findall(text) if f in _NAMES)

    def spelt(match: re.Match[str]) -> str:
        if not (keyword := spelling.get(name := _NAMES.get(match[1], ""))):
            return match[0]
        if name in _ALL and _ALL[name].is_switch:
            return f"{keyword}=True{match[2]}"
        values = [repr(word) if word.islower() else word for word in match[2].split()]
        value = f"({', '.join(values)})" if values[1:] else "".join(values)
        return f"{keyword}={value}" if value else f"`{keyword}`"

    kept: list[str] = []
    for sentence in re.findall(r".+?(?:[.?!]\s+|\n\s*|$)", message, re.DOTALL):
        if _COMMAND.search(sentence) or (kept and kept[-1].rstrip(" ").endswith(":\n")):
            kept.append(sentence)  # a command to type
            continue
        sentence = re.sub(r" \(-[^()]*\)", lambda m: "" if is_foreign(m[0]) else m[0], sentence)  # noqa: PLW2901
        end = sentence[len(sentence.rstrip(". \n")) :]
        clauses = sentence.removesuffix(end).split(", or ")
        own = [c for n, c in enumerate(clauses) if not is_foreign(c) or not (n or kept)]
        if own:
            text = ", or ".join(own)
            text = text if own[0] == clauses[0] else text[0].upper() + text[1:]
            kept.append(_FLAG.sub(spelt, text) + end)
    return "".join(kept).rstrip()
