"""Batch normalisation with the residual sum and ReLU that follow it, in two passes each way."""

from typing import NamedTuple

import cupy
import numpy as np

from cvfinetune.kernels._protocol import Running
from cvfinetune.kernels.cuda._arrays import by_channel, empty_image
from cvfinetune.kernels.cuda._launch import dense


class _Saved(NamedTuple):
    x: cupy.ndarray
    mask: cupy.ndarray | None  # of a ReLU
    mean: cupy.ndarray
    variance: cupy.ndarray
    eps: float
    gamma: cupy.ndarray
    of_batch: bool
    has_residual: bool


def normalize(
    x: cupy.ndarray,
    gamma: cupy.ndarray,
    beta: cupy.ndarray,
    eps: float,
    running: Running,
    residual: cupy.ndarray | None,
    relu: bool,
) -> tuple[cupy.ndarray, _Saved]:
    source, shape = by_channel(x)
    if running.fixed:
        mean, variance = running.mean.copy(), running.variance.copy()
    else:
        mean, variance = cupy.empty(shape[1], np.float32), cupy.empty(shape[1], np.float32)
        moved = (None, None) if running.decay is None else (running.mean, running.variance)
        decay = float(running.decay or 0)
        source.summing_columns("channel_moments", shape, x, mean, variance, *moved, decay)
    y, gamma = empty_image(x.shape, x.dtype), dense(gamma)
    mask = source.new_mask(shape) if relu else None
    steps = mean, variance, eps, gamma, dense(beta), residual, bool(relu), mask
    source.over_columns("channel_finish", shape, x, y, *steps)
    return y, _Saved(x, mask, mean, variance, eps, gamma, not running.fixed, residual is not None)


def normalize_gradients(
    gy: cupy.ndarray, saved: _Saved
) -> tuple[cupy.ndarray, cupy.ndarray, cupy.ndarray, cupy.ndarray]:
    x, mask, mean, variance, eps, gamma, of_batch, has_residual = saved
    source, shape = by_channel(x)
    g_gamma, g_beta = cupy.empty_like(gamma), cupy.empty_like(gamma)
    inputs = gy, x, mask, mean, variance, eps
    source.summing_columns("channel_gradient_sums", shape, *inputs, g_gamma, g_beta)
    gx = empty_image(x.shape, x.dtype)
    passed = empty_image(x.shape, x.dtype) if has_residual and mask is not None else None
    sums = g_gamma, g_beta, of_batch
    source.over_columns("channel_gradient", shape, *inputs, gamma, *sums, gx, passed)
    return gx, g_gamma, g_beta, gy if passed is None else passed
