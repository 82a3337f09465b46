"""Small arrays on their way to the host."""

from collections.abc import Iterable

import cupy
import cupyx
import numpy as np


class Readback:
    """Copies the arrays as they will be once the work that is queued so far is done."""

    def __init__(self, arrays: Iterable[cupy.ndarray]) -> None:
        self._copies = [
            array.get(out=cupyx.empty_pinned(array.shape, array.dtype), blocking=False)
            for array in arrays
        ]
        # A waiting thread sleeps, and leaves its core to the loader.
        self._copied = cupy.cuda.Event(block=True, disable_timing=True)
        self._copied.record()

    @property
    def has_arrived(self) -> bool:
        return self._copied.done

    def wait(self) -> list[np.ndarray]:
        if not self.has_arrived:
            self._copied.synchronize()
        return self._copies
