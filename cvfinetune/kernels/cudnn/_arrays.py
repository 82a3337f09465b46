"""CuPy's side: channels-last images, the stream, and the steps that are elementwise."""

import functools
import threading
from ctypes import c_void_p
from typing import Any

import cupy

from cvfinetune.kernels.cudnn import _library

_ALIGNMENT = 16  # bytes, for tensor cores
_handles = threading.local()  # a handle serves one thread and one device


def handle() -> c_void_p:
    """cuDNN on CuPy's current device and stream."""
    known, device = vars(_handles), str(cupy.cuda.get_device_id())
    if device not in known:
        known[device] = _library.create()
    _library.call("SetStream", known[device], cupy.cuda.get_current_stream().ptr)
    return known[device]


def workspace(size: int) -> cupy.ndarray:
    """From CuPy's pool, which hands freed memory only to later work on the same stream."""
    return cupy.empty(size, "uint8")


def nhwc(image: cupy.ndarray) -> cupy.ndarray:
    return image.transpose(0, 2, 3, 1)


def empty_image(shape: tuple[int, ...], dtype: str) -> cupy.ndarray:
    n, channels, height, width = shape
    return cupy.empty((n, height, width, channels), dtype).transpose(0, 3, 1, 2)


def native(image: cupy.ndarray, dtype: str | None = None) -> cupy.ndarray:
    pixels, dtype = nhwc(image), dtype or image.dtype
    if pixels.flags.c_contiguous and image.dtype == dtype and image.data.ptr % _ALIGNMENT == 0:
        return image
    return pixels.astype(dtype, order="C").transpose(0, 3, 1, 2)


def channel_sums(image: cupy.ndarray) -> cupy.ndarray:
    return nhwc(image).sum(axis=(0, 1, 2), dtype="float32")


_relu_gradient = cupy.ElementwiseKernel(
    "T gy, T y", "T gx", "gx = float(y) > 0 ? gy : T(0)", "cvfinetune_relu_gradient"
)


def relu_gradient(gy: cupy.ndarray, y: cupy.ndarray) -> cupy.ndarray:
    gx = empty_image(y.shape, y.dtype)
    _relu_gradient(nhwc(gy), nhwc(y), nhwc(gx))
    return gx


def finish(
    x: cupy.ndarray,
    y: cupy.ndarray,
    scale: cupy.ndarray = None,
    shift: cupy.ndarray = None,
    residual: cupy.ndarray = None,
    relu: bool = False,
) -> cupy.ndarray:
    """Writes relu(x * scale + shift + residual) to y, which may be x, and returns y."""
    steps = scale, shift, None if residual is None else nhwc(residual)
    given = [array for array in steps if array is not None]
    if given or relu or y is not x:
        _finishing_kernel(*(array is not None for array in steps), relu)(nhwc(x), *given, nhwc(y))
    return y


@functools.cache
def _finishing_kernel(scale: bool, shift: bool, residual: bool, relu: bool) -> Any:
    inputs = "T x" + ", float32 scale" * scale + ", float32 shift" * shift + ", T other" * residual
    value = "float(x)" + " * scale" * scale + " + shift" * shift + " + float(other)" * residual
    result = "v < 0 ? 0.0f : v" if relu else "v"  # NaN stays NaN, so that divergence shows
    code = f"float v = {value}; y = T({result})"
    return cupy.ElementwiseKernel(inputs, "T y", code, "cvfinetune_finish")
