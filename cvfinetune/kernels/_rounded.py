"""Results that stay in bfloat16 from one kernel to the next, and are float32 to all other code.

Chainer and NumPy have no such type, so a kernel gives the numbers' bits, as uint16. A `Rounded`
variable holds those, and widens them when anything but a kernel first reads its array.
"""

import functools
from collections.abc import Callable
from typing import Any

import chainer
import numpy as np

from cvfinetune.kernels._protocol import Array

BFLOAT16 = np.dtype(np.uint16)


def widened(array: Array) -> Array:
    """Float32 for the bits of bfloat16, in the same memory order. Other arrays stay as they are."""
    if array.dtype != BFLOAT16:
        return array
    return np.left_shift(array, 16, dtype=np.uint32).view(np.float32)


@functools.lru_cache(maxsize=1024)
def _stand_in(shape: tuple[int, ...]) -> np.ndarray:
    """Takes no memory. It is NaN, so that nothing could be computed from it unnoticed."""
    return np.broadcast_to(np.float32("nan"), shape)


class _Storage(list):
    """In place of `Variable._data`, the list of one array through which Chainer reads it."""

    def __init__(self, bits: np.ndarray, node: Any) -> None:
        super().__init__([_stand_in(bits.shape)])
        self.bits: np.ndarray | None = bits
        self.node, node.is_unread = node, True

    def __getitem__(self, index: Any) -> Any:
        if self.bits is not None:
            self[0] = widened(self.bits)
        return super().__getitem__(index)

    def __setitem__(self, index: Any, array: Any) -> None:
        self.bits, self.node.is_unread = None, False
        super().__setitem__(index, array)


class Rounded(chainer.Variable):
    def __init__(self, bits: np.ndarray, requires_grad: bool) -> None:
        super().__init__(_stand_in(bits.shape), requires_grad=requires_grad)
        self._data, self._device = _Storage(bits, self.node), chainer.backend.CpuDevice()

    def __copy__(self) -> chainer.Variable:
        return chainer.Variable(self.array, name=self.name, requires_grad=self.requires_grad)

    def __len__(self) -> int:
        return len(outline(self))

    shape = property(lambda self: outline(self).shape)
    ndim = property(lambda self: outline(self).ndim)
    size = property(lambda self: outline(self).size)
    dtype = property(lambda self: outline(self).dtype)


class _RoundedGradient(chainer.Variable):
    """Chainer looks at each gradient's array, so this one is never widened. Only kernels get it."""

    def __init__(self, bits: np.ndarray) -> None:
        super().__init__(_stand_in(bits.shape))
        self.bits = bits


def variable(array: Array, requires_grad: bool) -> chainer.Variable:
    if array.dtype == BFLOAT16:
        return Rounded(array, requires_grad)
    return chainer.Variable(array, requires_grad=requires_grad)


def gradient(array: Array, of: Any, hidden: bool) -> chainer.Variable:
    """For the variable node `of`. It keeps its bits if only kernels have used or can see that."""
    is_private = hidden and getattr(of, "is_unread", False) and of.get_variable_or_none() is None
    if is_private and array.dtype == BFLOAT16:
        return _RoundedGradient(array)
    return chainer.Variable(widened(array))


def stored(x: Any) -> Array:
    """The array of a variable, or its bits."""
    holder = x if type(x) is _RoundedGradient else x._data if type(x) is Rounded else None
    bits = getattr(holder, "bits", None)
    return chainer.as_array(x) if bits is None else bits


def reader(backend: Any) -> Callable[[Any], Array]:
    """What gives this back end its inputs, in the selected precision."""
    return stored if getattr(backend, "narrow_type", bool)() == BFLOAT16 else chainer.as_array


def outline(x: Any) -> Array:
    """An array with the shape, dtype and device of x. Its numbers are not to be read."""
    return list.__getitem__(x._data, 0) if type(x) is Rounded else chainer.as_array(x)
