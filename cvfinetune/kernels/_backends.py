"""Which back end the units use."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

from cvfinetune.errors import UserError, nearest

_NAMES = ("auto", "chainer", "onednn")


@contextlib.contextmanager
def using_backend(name: str) -> Iterator[None]:
    """Selects the back end inside the block: "auto", "chainer" or "onednn"."""
    if name not in _NAMES:
        raise UserError(f"There is no back end {name!r}. {nearest(name, _NAMES)}")
    if name == "onednn":
        raise UserError("The back end 'onednn' cannot be used here. Use --backend auto.")
    yield


def describe_backend(xp: ModuleType) -> str:
    """What computes the units on this array module, such as "oneDNN 3.2 (AVX2), 2 threads"."""
    return "Chainer (no other back end)"
