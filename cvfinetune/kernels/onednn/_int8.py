"""Frozen layers in 8-bit integers.

Weights have a scale for each output channel. Inputs get theirs as they come, one for each token
or image. So nothing is calibrated, and no result depends on the rest of its batch.
"""

from typing import Any

import numpy as np

from cvfinetune.kernels._protocol import Window
from cvfinetune.kernels._rounded import widened
from cvfinetune.kernels.onednn import _direct
from cvfinetune.kernels.onednn._arrays import arrange, empty_image, nhwc
from cvfinetune.kernels.onednn._buffers import empty
from cvfinetune.kernels.onednn._library import ADD, INT8, MULTIPLY, UINT8, Layout, primitive

_TINY = np.float32(1e-30)  # in place of a step of zero
_FEWEST_INPUTS = 32  # of a sum. With fewer, the rounding costs more time than it saves.


def suits(inputs: int, groups: int = 1) -> bool:
    return groups == 1 and inputs >= _FEWEST_INPUTS


def _extents(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's largest magnitude, or NaN if it has one, and whether it has a negative number.

    As signed integers, the bits of floats rank the positive ones. As unsigned, negative ones lead.
    """
    width, flat = rows.itemsize, rows.reshape(-1)
    starts, sign = np.arange(0, rows.size, rows.shape[1]), 1 << (8 * width - 1)
    positive = np.maximum.reduceat(flat.view(f"i{width}"), starts)
    negative = np.maximum.reduceat(flat.view(f"u{width}"), starts)
    largest = np.maximum(positive, (negative & (sign - 1)).view(positive.dtype)).view(rows.dtype)
    return widened(largest), negative > sign


def _divided(rows: np.ndarray, steps: np.ndarray, dtype: np.dtype) -> np.ndarray:
    whole, factors = empty(rows.shape, dtype), (1 / steps)[:, None]
    layouts = map(Layout.of, (rows, factors, whole))
    primitive("binary", MULTIPLY, *layouts)(src=rows, src1=factors, dst=whole)
    return whole


def _quantized(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    steps = np.maximum(_extents(rows)[0] / 127, _TINY)
    return _divided(rows, steps, INT8), steps


def project(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None,
    residual: np.ndarray | None,
    kept: dict[Any, Any],
    dtype: np.dtype,
    then: tuple[Any, ...],
) -> np.ndarray:
    """then(x @ w + b) + residual. Only a stack of matrices takes a factor for each row."""
    (whole, steps), y = _quantized(x), empty((len(x), w.shape[1]), dtype)
    operands = {"operand0": steps[None, :, None]}
    after = [("binary", MULTIPLY, Layout.of(operands["operand0"]))]

    def add(addend: np.ndarray) -> None:
        operands[f"operand{len(after)}"] = addend
        after.append(("binary", ADD, Layout.of(addend)))

    if b is not None:
        add(b[None, None])
    after += then
    if residual is not None:
        add(residual[None])
    layouts = Layout.of(whole[None]), Layout((1, *w.shape), None, INT8), None, Layout.of(y[None])
    product = primitive("matmul", *layouts, then=(("scales", "weights", 1 << 2), *after))
    if (layout := product.chosen("weights")) not in kept:
        columns, scales = _quantized(np.ascontiguousarray(w.T))
        kept[layout] = arrange(np.ascontiguousarray(columns.T)[None], layout), scales
    weights, scales = kept[layout]
    product(src=whole, weights=weights, weights_scale=scales, dst=y, **operands)
    return y


def convolve(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None,
    window: Window,
    residual: np.ndarray | None,
    relu: bool,
    kept: dict[Any, Any],
) -> np.ndarray:
    """An image with no negative number, as after a ReLU, gets all 255 steps."""
    y = empty_image((len(x), len(w), *window.output_size(x.shape)), x.dtype)
    rows, shapes = nhwc(x).reshape(len(x), 1, -1), (x[:1].shape, y[:1].shape)
    then = ("scales", "src", 0), ("scales", "weights", 1), *_direct.ending(y[:1], residual, relu)
    for index, row in enumerate(rows):
        largest, (is_signed,) = _extents(row)
        dtype, step = INT8 if is_signed else UINT8, largest / (127 if is_signed else 255)
        forward = _direct.forward(*shapes, window, b is not None, (dtype, INT8, y.dtype), then)
        if (layout := forward.chosen("weights")) not in kept:
            filters, scales = _quantized(w.reshape(len(w), -1))
            kept[layout] = arrange(filters.reshape(w.shape), layout), scales
        weights, scales = kept[layout]
        step = np.maximum(step, _TINY)
        forward(
            src=_divided(row, step, dtype),
            src_scale=step,
            weights=weights,
            weights_scale=scales,
            bias=b,
            operand0=None if residual is None else residual[index],
            dst=y[index],
        )
    return y
