"""Windows that move over images: convolution as products with patches, and max pooling."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cvfinetune.kernels._buffers import empty
from cvfinetune.kernels._host_images import batch_slices, empty_image, nhwc, pixels
from cvfinetune.kernels._protocol import Window
from cvfinetune.kernels.portable._arrays import Rows, rectify

_POINTWISE = Window((1, 1), (1, 1), (0, 0))
_PATCH_ELEMENTS, _POOLED_ELEMENTS = 2**21, 2**17


def _canvas(shape: tuple[int, ...], window: Window) -> tuple[np.ndarray, np.ndarray]:
    """(N, H, W, C) with room for every window, and the part of it that the images take."""
    n, channels, height, width = shape
    axes = zip(
        shape[2:],
        window.output_size(shape),
        window.stride,
        window.extent(),
        window.pad,
        strict=True,
    )
    sides = [max((out - 1) * step + extent, side + pad) for side, out, step, extent, pad in axes]
    canvas, (top, left) = empty((n, *sides, channels)), window.pad
    return canvas, canvas[:, top : top + height, left : left + width]


def _windows(canvas: np.ndarray, shape: tuple[int, ...], window: Window) -> np.ndarray:
    """A view of shape (N, output rows, output columns, filter rows, filter columns, C)."""
    image, row, column, channel = canvas.strides
    (down, across), (gap_down, gap_across) = window.stride, window.dilate
    strides = image, row * down, column * across, row * gap_down, column * gap_across, channel
    return as_strided(
        canvas, (shape[0], *window.output_size(shape), *window.size, shape[1]), strides
    )


def _windows_of(x: np.ndarray, window: Window, border: float = 0) -> np.ndarray:
    if window.pad == (0, 0) and not window.cover_all:
        return _windows(nhwc(x), x.shape, window)
    canvas, inside = _canvas(x.shape, window)
    canvas.fill(border)
    inside[...] = nhwc(x)
    return _windows(canvas, x.shape, window)


def _taps(windows: np.ndarray) -> Iterator[np.ndarray]:
    for i, j in itertools.product(*map(range, windows.shape[3:5])):
        yield windows[:, :, :, i, j]


def _by_group(image: np.ndarray, groups: int) -> np.ndarray:
    """A view of shape (groups, pixels, channels of a group)."""
    return pixels(image).reshape(-1, groups, image.shape[1] // groups).swapaxes(0, 1)


def _patches(x: np.ndarray, window: Window) -> np.ndarray:
    """Of shape (groups, output pixels, what a filter reads)."""
    if window == _POINTWISE:
        return pixels(x)[None]
    windows = _windows_of(x, window)
    grouped = np.moveaxis(windows.reshape(*windows.shape[:5], window.groups, -1), 5, 0)
    patches = empty(grouped.shape)
    patches[...] = grouped
    return patches.reshape(window.groups, math.prod(windows.shape[:3]), -1)


def _parts(x_shape: tuple[int, ...], window: Window) -> list[slice]:
    if window == _POINTWISE:
        return [slice(None)]
    each = x_shape[1] * math.prod((*window.output_size(x_shape), *window.size))
    return batch_slices(x_shape[0], each, _PATCH_ELEMENTS)


def _is_depthwise(x_shape: tuple[int, ...], out_channels: int, window: Window) -> bool:
    return x_shape[1] == out_channels == window.groups > 1


def filters(w: np.ndarray, dtype: Any, kept: dict[Any, Any] | None) -> np.ndarray:
    """Of shape (K, h, w, C / groups), which is the order of a patch."""
    kept = {} if kept is None else kept
    if "patchwise" not in kept:
        kept["patchwise"] = np.ascontiguousarray(nhwc(w))
    return kept["patchwise"]


def convolve(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None,
    window: Window,
    residual: np.ndarray | None,
    relu: bool,
    kept: dict[Any, Any] | None,
) -> np.ndarray:
    y, groups = empty_image((len(x), len(w), *window.output_size(x.shape))), window.groups
    for part in _parts(x.shape, window):
        if _is_depthwise(x.shape, len(w), window):
            taps = np.ascontiguousarray(w[..., 0].transpose(1, 2, 0))
            np.einsum("nhwijc,ijc->nhwc", _windows_of(x[part], window), taps, out=nhwc(y[part]))
        else:
            matrices = w.reshape(groups, len(w) // groups, -1).mT
            np.matmul(_patches(x[part], window), matrices, out=_by_group(y[part], groups))
    if b is None and residual is None and not relu:
        return y
    rows = Rows(y)
    bias = None if b is None else rows.spread(b)
    for block, added in rows.blocks(y, residual):
        for term in (term for term in (bias, added) if term is not None):
            np.add(block, term, out=block)
        if relu:
            rectify(block)
    return y


def convolve_input_gradient(
    gy: np.ndarray,
    w: np.ndarray,
    window: Window,
    x_shape: tuple[int, ...],
    plus: np.ndarray | None,
) -> np.ndarray:
    gx = empty_image(x_shape)
    if window == _POINTWISE:
        np.matmul(pixels(gy), w.reshape(len(w), -1), out=pixels(gx))
    else:
        for part in _parts(x_shape, window):
            _scatter(_tap_gradients(gy[part], w, window, x_shape), window, gx[part])
    if plus is not None:
        gx += plus
    return gx


def _tap_gradients(
    gy: np.ndarray, w: np.ndarray, window: Window, x_shape: tuple[int, ...]
) -> Iterator[np.ndarray]:
    """What goes back through each tap of the filter, in one array that is used again."""
    result, groups = empty_image((len(gy), x_shape[1], *gy.shape[2:])), window.groups
    for i, j in itertools.product(*map(range, window.size)):
        if _is_depthwise(x_shape, len(w), window):
            np.multiply(nhwc(gy), w[:, i, j, 0].copy(), out=nhwc(result))
        else:
            matrices = w[:, i, j].reshape(groups, len(w) // groups, -1)
            np.matmul(_by_group(gy, groups), matrices, out=_by_group(result, groups))
        yield nhwc(result)


def _scatter(gradients: Iterator[np.ndarray], window: Window, gx: np.ndarray) -> None:
    canvas, inside = _canvas(gx.shape, window)
    canvas.fill(0)
    for tap, gradient in zip(_taps(_windows(canvas, gx.shape, window)), gradients, strict=True):
        np.add(tap, gradient, out=tap)
    nhwc(gx)[...] = inside


def convolve_weight_gradient(gy: np.ndarray, x: np.ndarray, window: Window) -> np.ndarray:
    def of(part: slice) -> np.ndarray:
        if _is_depthwise(x.shape, gy.shape[1], window):
            windows = _windows_of(x[part], window)
            return np.einsum("nhwijc,nhwc->ijc", windows, nhwc(gy[part])).transpose(2, 0, 1)
        patches, gradients = _patches(x[part], window), _by_group(gy[part], window.groups).mT
        return np.matmul(gradients, patches, out=empty((*gradients.shape[:2], patches.shape[2])))

    first, *rest = _parts(x.shape, window)
    total = of(first)
    for part in rest:
        total += of(part)
    return np.ascontiguousarray(total.reshape(gy.shape[1], *window.size, -1).transpose(0, 3, 1, 2))


def max_pool(x: np.ndarray, window: Window, training: bool) -> tuple[np.ndarray, Any]:
    y = empty_image((*x.shape[:2], *window.output_size(x.shape)))
    for part in batch_slices(len(x), x[0].size, _POOLED_ELEMENTS):
        first, *rest = _taps(_windows_of(x[part], window, -np.inf))
        (maxima := nhwc(y[part]))[...] = first
        for tap in rest:
            np.maximum(maxima, tap, out=maxima)
    return y, (x, y, window) if training else None


def max_pool_gradient(gy: np.ndarray, saved: Any) -> np.ndarray:
    x, y, window = saved

    def shares(part: slice) -> Iterator[np.ndarray]:
        left = nhwc(gy[part]).copy()  # of equal pixels, the first takes all
        for tap in _taps(_windows_of(x[part], window, -np.inf)):
            yield (share := left * (tap == nhwc(y[part])))
            left -= share

    gx = empty_image(x.shape)
    for part in batch_slices(len(x), x[0].size, _POOLED_ELEMENTS):
        _scatter(shares(part), window, gx[part])
    return gx
