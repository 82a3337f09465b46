"""Activations, and the steps of squeeze-and-excitation."""

from typing import Any

import numpy as np

from cvfinetune.kernels._buffers import empty
from cvfinetune.kernels._host_images import dense, empty_image, nhwc
from cvfinetune.kernels._rounded import widened
from cvfinetune.kernels.onednn._arrays import flat, matmul, nan_in, native, typed
from cvfinetune.kernels.onednn._library import (
    ADD,
    FLOAT32,
    MULTIPLY,
    RELU,
    RELU_PARAMETERS,
    TRAINING,
    Layout,
    Primitive,
    primitive,
    watched,
)

_ALGORITHMS = {  # each with its alpha and beta
    "relu": (0x20, 0.0, 0.0),
    "relu6": (0x2F, 0.0, 6.0),
    "sigmoid": (0x29, 0.0, 0.0),
    "hard_sigmoid": (0x28, 1 / 6, 0.5),
    "silu": (0x2C, 1.0, 0.0),
    "hard_swish": (0x34, 1 / 6, 0.5),
    "gelu": (0x31, 0.0, 0.0),
    "gelu_tanh": (0x2B, 0.0, 0.0),
    "quick_gelu": (0x2C, 1.702, 0.0),
}


def post_operation(name: str) -> tuple[Any, ...] | None:
    """The activation as part of a product, unless that would lose a NaN."""
    return None if name in ("relu", "relu6") else ("eltwise", *_ALGORITHMS[name])


def _forward(x: np.ndarray, algorithm: int, *parameters: float) -> Primitive:
    return primitive("eltwise_forward", TRAINING, algorithm, flat(x), flat(x), *parameters)


def _readable(x: np.ndarray) -> np.ndarray:
    return native(x) if x.ndim == 4 else dense(x)


def _like(x: np.ndarray) -> np.ndarray:
    return (empty_image if x.ndim == 4 else empty)(x.shape, x.dtype)


def activate(x: np.ndarray, name: str) -> np.ndarray:
    x, y = _readable(x), _like(x)
    algorithm = (RELU, *RELU_PARAMETERS) if name == "relu" else _ALGORITHMS[name]
    _forward(x, *algorithm)(src=x, dst=y)
    if name == "relu6":  # clipping loses NaN, which diverged weights put in every pixel
        watched.set(None)  # a tape would not repeat this
        first = (..., 0, 0) if x.ndim == 4 else ...
        y[first][np.isnan(widened(x[first]))] = nan_in(y)
    return y


def activation_gradient(gy: np.ndarray, x: np.ndarray, name: str) -> np.ndarray:
    (algorithm, *parameters), row, gx = _ALGORITHMS[name], flat(x), _like(x)
    hint = _forward(x, algorithm, *parameters)
    backward = primitive("eltwise_backward", algorithm, row, row, row, *parameters, hint)
    backward(src=_readable(x), diff_dst=_readable(typed(gy, x.dtype)), diff_src=gx)
    return gx


def _by_image(image: np.ndarray) -> np.ndarray:
    return nhwc(image).reshape(len(image), -1, image.shape[1])


def channel_means(x: np.ndarray) -> np.ndarray:
    rows, means = _by_image(x), empty(x.shape[:2])
    area = rows.shape[1]
    share = 1 / area if x.dtype == FLOAT32 else 1  # bfloat16 would round it
    matmul(typed(np.full((1, 1, area), share, np.float32), x.dtype), rows, means[:, None])
    return means if x.dtype == FLOAT32 else means / area


def _combine(algorithm: int, x: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    y, numbers = empty_image(x.shape, x.dtype), dense(numbers)[:, :, None, None]
    image = Layout.of(y)
    primitive("binary", algorithm, image, Layout.of(numbers), image)(src=x, src1=numbers, dst=y)
    return y


def scale_channels(x: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return _combine(MULTIPLY, x, scales)


def shift_channels(x: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    return _combine(ADD, x, shifts)


def channel_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("npc,npc->nc", *(_by_image(typed(each, FLOAT32)) for each in (a, b)))
