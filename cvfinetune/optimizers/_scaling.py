"""Dynamic loss scaling, which keeps float16 gradients from vanishing."""

from collections.abc import Sequence
from typing import Any

import chainer


class LossScale:
    """Halves when a gradient overflows, and doubles after `interval` updates without that.

    Powers of two make scaling and unscaling exact.
    """

    def __init__(self, value: float = 2.0**12, interval: int = 1000) -> None:
        self.value = value
        self.interval = interval
        self._clean_updates = 0

    def unscale(self, gradients: Sequence[Any]) -> bool:
        """Divide in place, adapt the scale, and tell whether the gradients can be used."""
        xp = chainer.backend.get_array_module(*gradients)
        finite = bool(xp.stack([xp.isfinite(gradient).all() for gradient in gradients]).all())
        if not finite:
            self.value, self._clean_updates = self.value / 2, 0
            return False
        for gradient in gradients:
            xp.multiply(gradient, 1 / self.value, out=gradient)
        self._clean_updates += 1
        if self._clean_updates == self.interval:
            self.value, self._clean_updates = min(self.value * 2, 2.0**24), 0
        return True

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self.value = float(serializer("value", self.value))
        self._clean_updates = int(serializer("clean_updates", self._clean_updates))
