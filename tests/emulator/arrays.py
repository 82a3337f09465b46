"""Device memory as NumPy arrays, and the arithmetic that the libraries' stand-ins share."""

import ctypes
import functools
from ctypes import c_size_t, c_void_p

import numpy as np

from tests.emulator import compiler

# cudaDataType, which cuDNN's numbers happen to match.
DTYPES = {0: np.dtype("float32"), 1: np.dtype("float64"), 2: np.dtype("float16")}
_CONVERSIONS = """
template <class To, class From> void convert(To *to, From *from, unsigned long count) {
    while (count--) *to++ = *from++;
}
extern "C" void to_float32(float *to, _Float16 *from, long count) { convert(to, from, count); }
extern "C" void to_float16(_Float16 *to, float *from, long count) { convert(to, from, count); }
"""


def at(address, dtype, shape, strides=None):
    """Strides count elements."""
    dtype = np.dtype(dtype)
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": dtype.str,
        "shape": tuple(shape),
    }
    if strides is not None:
        interface["strides"] = tuple(stride * dtype.itemsize for stride in strides)
    return np.asarray(_Memory(interface))


class _Memory:
    def __init__(self, interface):
        self.__array_interface__ = interface


@functools.cache
def _conversions():
    return ctypes.CDLL(compiler.build(_CONVERSIONS, "-O2"))


def _converted(array, dtype):
    """Between float16 and float32, by the CPU's instruction. NumPy takes many times as long."""
    source = array if array.flags.forc else array.copy(order="K")
    target = np.empty_like(source, dtype)
    convert = getattr(_conversions(), f"to_{target.dtype.name}")
    convert(c_void_p(target.ctypes.data), c_void_p(source.ctypes.data), c_size_t(source.size))
    return target


def factor(array, tf32=False):
    """As it enters a product: float32 at least, and with TF32 rounded to 10 bits."""
    if array.dtype == np.float16:
        return _converted(array, np.float32)
    if tf32 and array.dtype == np.float32:
        rounded = ((array.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
        return np.where(np.isnan(array), array, rounded)
    return array


def store(target, product, alpha=1, beta=0, addend=None, bias=None):
    """target = alpha * product + beta * addend + bias. With beta 0, the addend is not read."""
    if alpha != 1:
        product *= alpha
    if beta != 0:
        product += beta * factor(target if addend is None else addend)
    if bias is not None:
        product += factor(bias)
    target[...] = _converted(product, np.float16) if target.dtype == np.float16 else product


def quietly(function):
    """A card does not warn of an overflow."""
    return np.errstate(all="ignore")(function)
