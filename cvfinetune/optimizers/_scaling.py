"""Dynamic loss scaling, which keeps float16 gradients from vanishing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import chainer

from cvfinetune.optimizers._divergence import diverged

LARGEST_SCALE, _SMALLEST_SCALE = 2.0**24, 2.0**-10


class LossScale:
    """Halves when a gradient overflows, and doubles after `interval` updates without that.

    Powers of two make scaling and unscaling exact.
    """

    _catch_up: Callable[[], None] | None = None  # with a GPU that has counted further

    def __init__(self, value: float = 2.0**12, interval: int = 1000) -> None:
        self._value = value
        self.interval = interval
        self._clean_updates = 0

    @property
    def value(self) -> float:
        """The scale of the next update. On a GPU, reading it waits for those before."""
        if self._catch_up:
            self._catch_up()
        return self._value

    @value.setter
    def value(self, value: float) -> None:
        if self._catch_up:
            self._catch_up()
        self._value = value

    def unscale(self, gradients: Sequence[Any]) -> bool:
        """Divide in place, adapt the scale, and tell whether the gradients can be used."""
        xp = chainer.backend.get_array_module(*gradients)
        finite = bool(xp.stack([xp.isfinite(gradient).all() for gradient in gradients]).all())
        for gradient in gradients if finite else ():
            xp.multiply(gradient, 1 / self.value, out=gradient)
        self._adapt(overflowed=not finite)
        return finite

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self.value = float(serializer("value", self.value))
        self._clean_updates = int(serializer("clean_updates", self._clean_updates))

    def _adapt(self, overflowed: bool) -> None:
        """`decide_update` does the same on a GPU."""
        self._clean_updates = 0 if overflowed else self._clean_updates + 1
        if overflowed:
            self._value /= 2
        elif self._clean_updates == self.interval:
            self._value, self._clean_updates = min(self._value * 2, LARGEST_SCALE), 0

    def _refuse_hopeless(self, step: int) -> None:
        """After an overflow: one at this scale is no longer float16's fault."""
        if self._value < _SMALLEST_SCALE:
            raise diverged("A gradient", math.nan, step)
