"""The GPU back end: CuPy arrays, channels-last, on cuDNN 9. See `_protocol.Backend`.

Images are float32 or float16. Parameters, their gradients and statistics are always float32.
"""

# ruff: noqa: F401 (the imported functions are the back end)

import cupy

from cvfinetune.kernels._precision import arithmetic
from cvfinetune.kernels._protocol import Refused
from cvfinetune.kernels.cudnn import _library
from cvfinetune.kernels.cudnn._arrays import channel_sums, handle, native, relu_gradient
from cvfinetune.kernels.cudnn._convolution import (
    convolve,
    convolve_input_gradient,
    convolve_weight_gradient,
)
from cvfinetune.kernels.cudnn._normalization import normalize, normalize_gradients

__all__: list[str] = []


def describe() -> str:
    try:
        handle()
    except RuntimeError as error:  # CuPy's and cuDNN's
        raise OSError(error) from error
    choice = "deterministic" if arithmetic().deterministic else "timed"
    return f"{_library.version()} ({choice} algorithms)"


def covers(operation: str, *arrays: cupy.ndarray) -> bool:
    if operation not in ("convolve", "normalize"):
        return False
    x, *parameters = arrays
    # cuDNN gets bare addresses. With arrays in different places, Chainer says what is wrong.
    if not all(isinstance(a, cupy.ndarray) and a.device == x.device for a in parameters):
        return False
    if x.dtype.name not in _library.DATA_TYPES or any(a.dtype != "float32" for a in parameters):
        raise Refused("it takes float32 parameters, and float32 or float16 images")
    return True
