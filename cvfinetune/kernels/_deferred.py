"""Checks of numbers on a GPU, put off until reading those no longer stalls it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import chainer


class Check(NamedTuple):
    number: Any
    raise_if_wrong: Callable[[Any], None]


_put_off: ContextVar[list[Check] | None] = ContextVar("deferred_checks", default=None)


def check(number: Any, raise_if_wrong: Callable[[Any], None]) -> None:
    """Calls the function with the value of a 0-d array: now, unless that can be put off."""
    put_off = _put_off.get()
    if put_off is not None and isinstance(number, chainer.backends.cuda.ndarray):
        put_off.append(Check(number, raise_if_wrong))
    else:
        raise_if_wrong(number.item())


@contextlib.contextmanager
def deferring_checks() -> Iterator[list[Check]]:
    """Collects the checks of the block. Whoever opens it has to make them."""
    token = _put_off.set(put_off := list[Check]())
    try:
        yield put_off
    finally:
        _put_off.reset(token)
