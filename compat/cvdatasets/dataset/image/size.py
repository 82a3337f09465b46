"""A height and a width."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

SizeLike = float | Iterable[float]


class Size:
    """(height, width) in whole pixels, from a pair or one side. Arithmetic acts on each."""

    def __init__(self, value: SizeLike) -> None:
        sides = list(value) if isinstance(value, Iterable) else [value]
        self._sides = np.broadcast_to(np.rint(sides).astype(int), 2)

    def __iter__(self) -> Iterator[int]:
        return iter(self._sides.tolist())

    def __len__(self) -> int:
        return 2

    def __repr__(self) -> str:
        return f"Size({tuple(self)})"

    def __add__(self, other: Any) -> "Size":
        return Size(self._sides + other)

    def __sub__(self, other: Any) -> "Size":
        return Size(self._sides - other)

    def __mul__(self, other: Any) -> "Size":
        return Size(self._sides * other)

    def __truediv__(self, other: Any) -> "Size":
        return Size(self._sides / other)

    def __floordiv__(self, other: Any) -> "Size":
        return Size(self._sides // other)
