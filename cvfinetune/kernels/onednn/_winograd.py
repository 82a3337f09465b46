"""3x3 convolution in fewer multiplications: Winograd's F(m, 3) down the image's columns.

A tile of m output rows depends on m + 2 input rows. A small matrix turns those into m + 2 planes,
each plane is convolved with a 1x3 filter of its own, and another matrix turns the results into
the m rows. That takes 3 (m + 2) products where the direct way takes 9 m: 2.3 times fewer at m = 7.
Rows of a channels-last image are contiguous, so both transforms are plain matrix products.
Transforming along the rows too would lose in memory traffic what it saves in arithmetic.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from cvfinetune.kernels._buffers import empty
from cvfinetune.kernels._host_images import batch_slices, empty_image, nhwc
from cvfinetune.kernels._protocol import Window
from cvfinetune.kernels.onednn import _direct
from cvfinetune.kernels.onednn._arrays import arrange, copy, finish, matmul, staggered
from cvfinetune.kernels.onednn._library import Chosen

_SQUARE = Window((3, 3), (1, 1), (1, 1))
_ROW = Window((1, 3), (1, 1), (0, 1))


def pays(x_shape: tuple[int, ...], out_channels: int, window: Window) -> bool:
    """With few channels the images' transforms cost too much, and with few pixels the filter's."""
    n, channels, height, width = x_shape
    enough = min(channels, out_channels) >= 32 and height >= 4 and n * height * width >= 128
    return window == _SQUARE and enough


class _Tiling(NamedTuple):
    planes: int
    filter: np.ndarray  # (planes, 3)
    inputs: list[tuple[slice, np.ndarray]]  # each tile's rows, and its (planes, rows) matrix
    outputs: list[tuple[slice, np.ndarray]]


@functools.lru_cache(maxsize=256)
def _tiling(height: int) -> _Tiling:
    # Rounding errors grow with the tile. At 7 rows they reach 1e-5 of the largest output.
    m = min(range(2, 8), key=lambda m: -(-height // m) * (m + 2))
    # Toom-Cook: evaluate polynomials at points spread evenly over the projective line.
    angles = np.pi * np.arange(m + 2)[:, None] / (m + 2)

    def evaluation(terms: int) -> np.ndarray:
        powers = np.arange(terms)
        return np.sin(angles) ** powers * np.cos(angles) ** powers[::-1]

    def tiles(matrix: np.ndarray, offset: int) -> list[tuple[slice, np.ndarray]]:
        # Rows outside the image are zero, so their columns are left out and nothing is padded.
        found = []
        for top in range(offset, height + offset, m):
            start, stop = max(top, 0), min(top + matrix.shape[1], height)
            part = matrix[:, start - top : stop - top]
            found.append((slice(start, stop), np.ascontiguousarray(part, np.float32)))
        return found

    inputs = tiles(np.linalg.inv(evaluation(m + 2)).T, -1)
    return _Tiling(m + 2, evaluation(3).astype(np.float32), inputs, tiles(evaluation(m), 0))


def _rows(image: np.ndarray) -> np.ndarray:
    return nhwc(image).reshape(len(image), image.shape[2], -1)


def _to_planes(
    image: np.ndarray, tiles: list[tuple[slice, np.ndarray]], gap: int = 0
) -> np.ndarray:
    """An array of (planes, tiles, images, pixels of a row and `gap` zero pixels after them)."""
    rows = _rows(image)
    length = rows.shape[2]
    planes = empty((len(tiles[0][1]), len(tiles), len(image), length + gap * image.shape[1]))
    planes[..., length:] = 0
    for index, (span, matrix) in enumerate(tiles):
        matmul(matrix[None], rows[:, span], planes[:, index, :, :length].transpose(1, 0, 2))
    return planes


def _from_planes(
    planes: np.ndarray, tiling: _Tiling, image: np.ndarray, bias: np.ndarray | None, relu: bool
) -> None:
    rows, m = _rows(image), tiling.planes - 2
    full = image.shape[2] // m
    for first, stop in ((0, full), (full, len(tiling.outputs))):  # the last tile may be lower
        if first < stop:
            matrix = tiling.outputs[first][1].T[None, None]
            tiles = planes[:, first:stop].transpose(2, 1, 0, 3)
            target = rows[:, first * m : stop * m].reshape(*tiles.shape[:2], -1, rows.shape[2])
            matmul(matrix, tiles, target, bias, ("relu",) * relu)


def _filters(w: np.ndarray, matrix: np.ndarray, layout: Chosen) -> np.ndarray:
    """The 1x3 filter of each plane. The transform is linear, so any layout can go through it."""
    rows, filters = empty((3, layout.size)), empty((len(matrix), layout.size))
    for index, row in enumerate(rows):
        arrange(w[:, :, index : index + 1], layout, row)
    matmul(np.ascontiguousarray(matrix), rows, filters)
    return filters


def convolve(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None,
    residual: np.ndarray | None,
    relu: bool,
    kept: dict[Any, Any],
    transposed: bool = False,
) -> np.ndarray:
    """relu(x * w + b + residual). Transposed, it turns the gradient of y into that of x."""
    n, channels, height, width = x.shape
    tiling, out_channels = _tiling(height), w.shape[transposed]
    y = empty_image((n, out_channels, height, width))
    if b is not None and ("bias", width) not in kept:
        kept["bias", width] = np.tile(b, (1, 1, 1, width))
    bias = kept.get(("bias", width))
    each = tiling.planes * len(tiling.inputs) * width * max(channels, out_channels)
    for part in batch_slices(n, each):
        planes = _to_planes(x[part], tiling.inputs)
        results = empty((*planes.shape[:3], width * out_channels))
        count = planes.shape[1] * planes.shape[2]
        shapes = (1, channels, count, width), (1, out_channels, count, width)
        if transposed:
            step = _direct.backward_data(shapes[1], shapes[0], _ROW)
        else:
            step = _direct.forward(*shapes, _ROW)
        key = step.chosen("weights"), tiling.planes
        if key not in kept:
            kept[key] = _filters(w, tiling.filter[:, :: -1 if transposed else 1], key[0])
        for plane, weights, result in zip(planes, kept[key], results, strict=True):
            if transposed:
                step(diff_dst=plane, weights=weights, diff_src=result)
            else:
                step(src=plane, weights=weights, dst=result)
        _from_planes(results, tiling, y[part], bias, relu and residual is None)
        if residual is not None:
            finish(y[part], residual[part], relu)
    return y


def weight_gradient(gy: np.ndarray, x: np.ndarray) -> np.ndarray:
    n, channels, height, width = x.shape
    tiling, out_channels = _tiling(height), gy.shape[1]
    sums = empty((tiling.planes, 3, out_channels, channels))
    each = tiling.planes * len(tiling.inputs) * width * max(channels, out_channels)
    for part in batch_slices(n, each):
        # With a zero pixel between rows, a filter tap is a shift along one long row.
        inputs = _to_planes(x[part], tiling.inputs, 1).reshape(tiling.planes, -1, channels)
        outputs = _to_planes(gy[part], tiling.outputs, 1).reshape(tiling.planes, -1, out_channels)
        inputs, outputs = staggered(inputs), staggered(outputs).transpose(0, 2, 1)
        then = ("accumulate",) * (part.start > 0)
        matmul(outputs[:, :, 1:], inputs[:, :-1], sums[:, 0], then=then)
        matmul(outputs, inputs, sums[:, 1], then=then)
        matmul(outputs[:, :, :-1], inputs[:, 1:], sums[:, 2], then=then)
    taps, gw = empty((3, 3, out_channels, channels)), empty((out_channels, channels, 3, 3))
    matmul(tiling.filter.T, sums.reshape(tiling.planes, -1), taps.reshape(3, -1))
    copy(taps.transpose(2, 3, 0, 1), gw)
    return gw
