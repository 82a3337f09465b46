"""Batch normalisation, with the residual sum and ReLU that follow it."""

from typing import NamedTuple

import numpy as np

from cvfinetune.kernels.onednn._arrays import add_to, dense, empty_image, relu_gradient
from cvfinetune.kernels.onednn._buffers import empty
from cvfinetune.kernels.onednn._library import (
    BACKWARD,
    FUSED_RELU,
    GIVEN_STATISTICS,
    SCALE_AND_SHIFT,
    TRAINING,
    Layout,
    Primitive,
    primitive,
)


class _Saved(NamedTuple):
    x: np.ndarray
    gamma: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    eps: float
    flags: int
    mask: np.ndarray | None  # of a ReLU inside the primitive, one bit for each element
    y: np.ndarray | None  # of a ReLU after the residual sum


def _forward(x: np.ndarray, eps: float, flags: int) -> Primitive:
    # As a matrix of pixels, memory is read in order. As an image, it is read in strided sweeps.
    channels = x.shape[1]
    rows = Layout((x.size // channels, channels), (channels, 1))
    return primitive("batch_normalization_forward", TRAINING, rows, rows, eps, flags)


def normalize(
    x: np.ndarray,
    gamma: np.ndarray,
    beta: np.ndarray,
    eps: float,
    statistics: tuple[np.ndarray, np.ndarray] | None,
    residual: np.ndarray | None,
    relu: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, _Saved]:
    fused = relu and residual is None
    flags = SCALE_AND_SHIFT | FUSED_RELU * fused | GIVEN_STATISTICS * (statistics is not None)
    forward = _forward(x, eps, flags)
    mean, variance = np.array(statistics) if statistics else empty((2, len(gamma)))
    mask = empty((forward.chosen("workspace").size,)) if fused else None
    gamma, beta, y = dense(gamma), dense(beta), empty_image(x.shape)
    forward(src=x, scale=gamma, shift=beta, mean=mean, variance=variance, workspace=mask, dst=y)
    if fused and (lost := np.isnan(variance + gamma + beta)).any():
        y[:, lost] = np.nan  # this ReLU turns NaN into 0, which would hide a diverged run
    if residual is not None:
        add_to(y, residual, relu)
    saved = _Saved(x, gamma, mean, variance, eps, flags, mask, y if relu and not fused else None)
    return y, mean, variance, saved


def normalize_gradients(
    gy: np.ndarray, saved: _Saved
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    if saved.y is not None:
        gy = relu_gradient(gy, saved.y)
    forward = _forward(saved.x, saved.eps, saved.flags)
    rows = forward.chosen("src")
    backward = primitive(
        "batch_normalization_backward", BACKWARD, rows, rows, rows, saved.eps, saved.flags, forward
    )
    gx, g_gamma, g_beta = empty_image(gy.shape), empty(saved.mean.shape), empty(saved.mean.shape)
    backward(
        src=saved.x,
        scale=saved.gamma,
        mean=saved.mean,
        variance=saved.variance,
        workspace=saved.mask,
        diff_dst=gy,
        diff_src=gx,
        diff_scale=g_gamma,
        diff_shift=g_beta,
    )
    return gx, g_gamma, g_beta, gy
