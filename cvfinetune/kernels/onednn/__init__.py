"""The CPU back end: float32 NumPy arrays, channels-last, on oneDNN. See `_protocol.Backend`."""

import numpy as np

from cvfinetune.errors import counted
from cvfinetune.kernels import _half
from cvfinetune.kernels.onednn import _library
from cvfinetune.kernels.onednn._arrays import (
    add,
    channel_sums,
    column_sums,
    matrix_product,
    narrow,
    native,
    relu_gradient,
)
from cvfinetune.kernels.onednn._attention import attend, attend_gradient
from cvfinetune.kernels.onednn._convolution import (
    convolve,
    convolve_frozen,
    convolve_input_gradient,
    convolve_weight_gradient,
    filters,
)
from cvfinetune.kernels.onednn._elementwise import (
    activate,
    activation_gradient,
    channel_means,
    channel_products,
    scale_channels,
    shift_channels,
)
from cvfinetune.kernels.onednn._normalization import normalize, normalize_gradients
from cvfinetune.kernels.onednn._pooling import max_pool, max_pool_gradient
from cvfinetune.kernels.onednn._precisions import (
    has_bfloat16,
    has_int8,
    has_vnni,
    narrow_type,
    rounding,
)
from cvfinetune.kernels.onednn._tapes import Repeated
from cvfinetune.kernels.onednn._tokens import (
    factor,
    layer_norm,
    layer_norm_gradients,
    project,
    project_frozen,
)

__all__: list[str] = []


def describe() -> str:
    threads = _library.threads()
    return f"{_library.version()}, {counted(threads, 'threads')}"


def untested_build() -> str | None:
    """Names the library and the instructions, if our tests have never run that build."""
    is_for_windows = _library.library().file.suffix == ".dll"
    features = f"bfloat16: {has_bfloat16()}, VNNI: {has_vnni()}"
    return f"{_library.version()} for Windows, {features}" if is_for_windows else None


def covers(operation: str, *arrays: np.ndarray) -> bool:
    if operation == "linear" and _half.is_on():
        return False  # it has no float16
    return all(isinstance(array, np.ndarray) and array.dtype == np.float32 for array in arrays)
