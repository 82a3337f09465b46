"""The back end `numpy`: float32, channels-last, on NumPy and its BLAS. See `_protocol.Backend`.

Products are few and large. All other steps run in place, a block at a time, so that their
temporary arrays stay in the cache.
"""

import functools

import numpy as np
import threadpoolctl

from cvfinetune.errors import counted
from cvfinetune.kernels import _half
from cvfinetune.kernels._threads import thread_count
from cvfinetune.kernels.portable._activations import activate, activation_gradient
from cvfinetune.kernels.portable._arrays import (
    add,
    channel_means,
    channel_products,
    channel_sums,
    column_sums,
    matrix_product,
    native,
    relu_gradient,
    scale_channels,
    shift_channels,
)
from cvfinetune.kernels.portable._convolution import (
    convolve,
    convolve_input_gradient,
    convolve_weight_gradient,
    filters,
    max_pool,
    max_pool_gradient,
)
from cvfinetune.kernels.portable._normalization import normalize, normalize_gradients
from cvfinetune.kernels.portable._tokens import (
    attend,
    attend_gradient,
    factor,
    layer_norm,
    layer_norm_gradients,
    project,
    project_frozen,
)

__all__: list[str] = []


def describe() -> str:
    threads = _held_to(thread_count())
    blas = np.show_config("dicts").get("Build Dependencies", {}).get("blas", {}).get("name")
    return f"NumPy {np.__version__} ({blas}), {counted(threads, 'threads')}"


def covers(operation: str, *arrays: np.ndarray) -> bool:
    _held_to(thread_count())
    if operation == "linear" and _half.is_on():
        return False  # it has no float16
    return all(isinstance(array, np.ndarray) and array.dtype == np.float32 for array in arrays)


@functools.lru_cache(maxsize=1)
def _held_to(threads: int) -> int:
    """A BLAS knows of no cgroup's quota, nor of `set_threads`."""
    threadpoolctl.threadpool_limits(threads, "blas")
    return threads
