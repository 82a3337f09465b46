"""Convolution and its gradients, each by the method that suits the shapes.

The choice never depends on timing, so that every process gets the same bits.
"""

import itertools
from typing import Any

import numpy as np

from cvfinetune.kernels._protocol import Window
from cvfinetune.kernels.onednn import _direct, _winograd
from cvfinetune.kernels.onednn._arrays import (
    add_to,
    arrange,
    batch_slices,
    copy,
    dense,
    empty_image,
    image_layout,
    matmul,
    nhwc,
    pixels,
)
from cvfinetune.kernels.onednn._buffers import empty
from cvfinetune.kernels.onednn._library import ADD, Layout, primitive

_POINTWISE = Window((1, 1), (1, 1), (0, 0))
_BUDGET = 2**20  # elements of the patches that are in flight at once


def convolve(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None,
    window: Window,
    residual: np.ndarray | None,
    relu: bool,
    kept: dict[Any, Any] | None,
) -> np.ndarray:
    kept = {} if kept is None else kept
    w, b = dense(w), None if b is None else dense(b)
    if _winograd.pays(x.shape, len(w), window):
        return _winograd.convolve(x, w, b, residual, relu, kept)
    return _convolve_directly(x, w, b, window, residual, relu, kept)


def _convolve_directly(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None,
    window: Window,
    residual: np.ndarray | None,
    relu: bool,
    kept: dict[Any, Any],
) -> np.ndarray:
    y = empty_image((len(x), len(w), *window.output_size(x.shape)))
    then = ((ADD, image_layout(y.shape)),) * (residual is not None) + ("relu",) * relu
    forward = _direct.forward(x.shape, y.shape, window, b is not None, then)
    layout = forward.chosen("weights")
    if layout not in kept:
        kept[layout] = arrange(w.reshape(_direct.filter_shape(x.shape, y.shape, window)), layout)
    forward(src=x, weights=kept[layout], bias=b, addend=residual, dst=y)
    return y


def convolve_input_gradient(
    gy: np.ndarray,
    w: np.ndarray,
    window: Window,
    x_shape: tuple[int, ...],
    plus: np.ndarray | None,
) -> np.ndarray:
    w = dense(w)
    if _winograd.pays(x_shape, len(w), window):
        return _winograd.convolve(gy, w, None, plus, False, {}, transposed=True)
    if window == _POINTWISE:  # only the forward primitive can add in the same pass
        return _convolve_directly(gy, w.transpose(1, 0, 2, 3), None, window, plus, False, {})
    backward, gx = _direct.backward_data(x_shape, gy.shape, window), empty_image(x_shape)
    w = w.reshape(_direct.filter_shape(x_shape, gy.shape, window))
    backward(diff_dst=gy, weights=arrange(w, backward.chosen("weights")), diff_src=gx)
    if plus is not None:
        add_to(gx, plus)
    return gx


def convolve_weight_gradient(gy: np.ndarray, x: np.ndarray, window: Window) -> np.ndarray:
    if _winograd.pays(x.shape, gy.shape[1], window):
        return _winograd.weight_gradient(gy, x)
    gw = empty((gy.shape[1], x.shape[1] // window.groups, *window.size))
    if window == _POINTWISE:
        matmul(pixels(gy).T, pixels(x), gw.reshape(gw.shape[:2]))
    elif window.groups == 1 and x.shape[1] >= 16:
        _weight_gradient_from_patches(gy, x, window, gw)
    else:
        _weight_gradient_directly(gy, x, window, gw)
    return gw


def _weight_gradient_from_patches(
    gy: np.ndarray, x: np.ndarray, window: Window, gw: np.ndarray
) -> None:
    """Gathers the pixels under each filter tap, for one large matrix product."""
    taps = empty((len(gw), *window.size, x.shape[1]))
    shape = (*gy.shape[2:], *taps.shape[1:])
    each = gy[0, 0].size * taps[0].size
    parts = batch_slices(len(x), each, max(_BUDGET, 2 * taps.size))
    buffer = empty((len(x[parts[0]]), *shape))
    if any(window.pad):
        buffer[...] = 0  # the copies below never touch the padding
    for part in parts:
        images = nhwc(x[part])
        patches = buffer[: len(images)]
        for i, j in itertools.product(*map(range, window.size)):
            (rows, x_rows), (columns, x_columns) = (
                _overlap(axis, tap, window, x.shape, gy.shape) for axis, tap in enumerate((i, j))
            )
            copy(images[:, x_rows, x_columns], patches[:, rows, columns, i, j])
        then = ("accumulate",) * (part.start > 0)
        matrix = patches.reshape(-1, taps[0].size)
        matmul(pixels(gy[part]).T, matrix, taps.reshape(len(gw), -1), then=then)
    copy(taps, nhwc(gw))


def _overlap(
    axis: int, tap: int, window: Window, x_shape: tuple[int, ...], y_shape: tuple[int, ...]
) -> tuple[slice, slice]:
    """The outputs for which a filter tap lies inside the image, and the inputs that it reads."""
    stride, offset = window.stride[axis], tap * window.dilate[axis] - window.pad[axis]
    start = max(-(offset // stride), 0)
    stop = max(min((x_shape[2 + axis] - 1 - offset) // stride + 1, y_shape[2 + axis]), start)
    return slice(start, stop), slice(start * stride + offset, stop * stride + offset, stride)


def _weight_gradient_directly(
    gy: np.ndarray, x: np.ndarray, window: Window, gw: np.ndarray
) -> None:
    backward = _direct.backward_weights(x.shape, gy.shape, window)
    layout = backward.chosen("diff_weights")
    result = empty((layout.size,))
    backward(
        src=arrange(x, backward.chosen("src")),
        diff_dst=arrange(gy, backward.chosen("diff_dst")),
        diff_weights=result,
    )
    target = gw.reshape(_direct.filter_shape(x.shape, gy.shape, window))
    primitive("reorder", layout, Layout.of(target))(src=result, dst=target)
