"""Batch normalisation, with the residual sum and ReLU that follow it."""

from typing import NamedTuple

import numpy as np

from cvfinetune.kernels._protocol import Running
from cvfinetune.kernels.portable._arrays import Rows, column_sums, like, rectify


class _Saved(NamedTuple):
    x: np.ndarray
    y: np.ndarray | None  # of a ReLU
    gamma: np.ndarray
    mean: np.ndarray
    inverse: np.ndarray  # of the standard deviation
    fixed: bool


def _statistics(x: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """In one pass. Squares are taken around a guess at the mean, so that little cancels."""
    (first,) = next(rows.blocks(x))
    guess = (rows.gathered(column_sums(first)) * rows.channels / first.size).astype(np.float32)
    centre, (sums, squares) = rows.spread(guess), np.zeros((2, rows.width))
    for (block,) in rows.blocks(x):
        centred = block - centre
        sums += column_sums(centred)
        squares += column_sums(np.square(centred, out=centred))
    offset = rows.gathered(sums) / rows.count
    return guess + offset, np.maximum(rows.gathered(squares) / rows.count - offset**2, 0)


def normalize(
    x: np.ndarray,
    gamma: np.ndarray,
    beta: np.ndarray,
    eps: float,
    running: Running,
    residual: np.ndarray | None,
    relu: bool,
) -> tuple[np.ndarray, _Saved]:
    rows, y = Rows(x), like(x)
    mean, variance = (
        (running.mean.copy(), running.variance) if running.fixed else _statistics(x, rows)
    )
    inverse = (variance + eps) ** -0.5
    centre, scale, shift = map(rows.spread, (mean, gamma * inverse, beta))
    for block, added, result in rows.blocks(x, residual, y):
        np.subtract(block, centre, out=result)
        np.multiply(result, scale, out=result)
        np.add(result, shift, out=result)
        if added is not None:
            np.add(result, added, out=result)
        if relu:
            rectify(result)
    if not running.fixed and running.decay is not None:
        unbiased = variance * (rows.count / max(rows.count - 1, 1))
        for average, batch in ((running.mean, mean), (running.variance, unbiased)):
            average[...] = running.decay * average + (1 - running.decay) * batch
    return y, _Saved(x, y if relu else None, gamma, mean, inverse, running.fixed)


def normalize_gradients(
    gy: np.ndarray, saved: _Saved
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    x, y, gamma, mean, inverse, fixed = saved
    rows, gx, passed = Rows(x), like(x), gy if y is None else like(x)
    centre, (sums, products) = rows.spread(mean), np.zeros((2, rows.width))
    for block, given, output, g in rows.blocks(x, gy, y, passed):
        if output is not None:
            np.multiply(given, output > 0, out=g)
        centred = block - centre
        sums += column_sums(g)
        products += column_sums(np.multiply(centred, g, out=centred))
    g_beta, g_gamma = rows.gathered(sums), rows.gathered(products) * inverse
    share = 0 if fixed else 1 / rows.count  # of each pixel in the statistics
    scale, slope, shift = map(
        rows.spread, (gamma * inverse, g_gamma * inverse * share, g_beta * share)
    )
    for block, g, result in rows.blocks(x, passed, gx):
        np.subtract(centre, block, out=result)
        np.multiply(result, slope, out=result)
        np.add(result, g, out=result)
        np.subtract(result, shift, out=result)
        np.multiply(result, scale, out=result)
    return gx, g_gamma.astype(np.float32), g_beta.astype(np.float32), passed
