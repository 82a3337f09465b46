"""Max pooling."""

from typing import Any

import numpy as np

from cvfinetune.kernels._buffers import empty
from cvfinetune.kernels._host_images import empty_image
from cvfinetune.kernels._protocol import Window
from cvfinetune.kernels._rounded import widened
from cvfinetune.kernels.onednn._arrays import image_layout, nan_in, typed
from cvfinetune.kernels.onednn._library import INFERENCE, MAX_POOLING, TRAINING, primitive


def _arguments(x_shape: tuple[int, ...], window: Window, dtype: np.dtype) -> tuple[Any, ...]:
    size = window.output_size(x_shape)
    axes = zip(x_shape[2:], size, window.size, window.stride, window.pad, strict=True)
    pad_after = tuple(max((out - 1) * step + k - n - pad, 0) for n, out, k, step, pad in axes)
    x, y = image_layout(x_shape, dtype), image_layout((*x_shape[:2], *size), dtype)
    return MAX_POOLING, x, y, window.stride, window.size, (0, 0), window.pad, pad_after


def max_pool(x: np.ndarray, window: Window, training: bool) -> tuple[np.ndarray, Any]:
    mode = TRAINING if training else INFERENCE
    forward = primitive("pooling_forward", mode, *_arguments(x.shape, window, x.dtype))
    positions = empty((forward.chosen("workspace").size,)) if training else None
    y = empty_image((*x.shape[:2], *window.output_size(x.shape)), x.dtype)
    forward(src=x, workspace=positions, dst=y)
    # oneDNN skips NaN. Diverged weights put it in every pixel, so the first is enough to tell.
    if (lost := np.isnan(widened(x[:, :, 0, 0]))).any():
        y[:, :, 0, 0][lost] = nan_in(y)
    return y, (x.shape, x.dtype, window, positions)


def max_pool_gradient(gy: np.ndarray, saved: Any) -> np.ndarray:
    x_shape, dtype, window, positions = saved
    arguments, gx = _arguments(x_shape, window, dtype), empty_image(x_shape, dtype)
    forward = primitive("pooling_forward", TRAINING, *arguments)
    primitive("pooling_backward", *arguments, forward)(
        diff_dst=typed(gy, dtype), workspace=positions, diff_src=gx
    )
    return gx
