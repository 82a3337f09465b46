"""Batch normalisation, with the residual sum and ReLU that follow it."""

import functools
from ctypes import c_void_p
from typing import NamedTuple

import cupy

from cvfinetune.kernels._protocol import Refused
from cvfinetune.kernels.cudnn import _library
from cvfinetune.kernels.cudnn._arrays import (
    channel_sums,
    empty_image,
    finish,
    handle,
    relu_gradient,
    workspace,
)
from cvfinetune.kernels.cudnn._library import ONE, ZERO, call, size_from

_MODE = _library.BATCHNORM_SPATIAL_PERSISTENT, _library.BATCHNORM_OPS_BN
_ABSENT = None, None  # a descriptor and its data, which only cuDNN's fused modes read


class _Plan(NamedTuple):
    image: c_void_p
    vector: c_void_p
    forward_bytes: int
    backward_bytes: int
    reserve_bytes: int


class _Saved(NamedTuple):
    x: cupy.ndarray
    gamma: cupy.ndarray
    mean: cupy.ndarray
    inverse_std: cupy.ndarray
    eps: float
    reserve: cupy.ndarray | None  # None if the statistics were given
    y: cupy.ndarray | None  # of a ReLU


@functools.lru_cache(maxsize=4096)
def _plan(device: int, shape: tuple[int, ...], dtype: str) -> _Plan:
    if shape[0] * shape[2] * shape[3] == 1:
        raise Refused("batch statistics need more than one value in each channel")
    x = _library.tensor(shape, dtype)
    vector = _library.tensor((1, shape[1], 1, 1), "float32", _library.TENSOR_NCHW)
    get, first = "GetBatchNormalization", (handle(), *_MODE)
    return _Plan(
        x,
        vector,
        size_from(f"{get}ForwardTrainingExWorkspaceSize", *first, x, x, x, vector, None),
        size_from(f"{get}BackwardExWorkspaceSize", *first, x, x, x, None, x, vector, None),
        size_from(f"{get}TrainingExReserveSpaceSize", *first, None, x),
    )


def normalize(
    x: cupy.ndarray,
    gamma: cupy.ndarray,
    beta: cupy.ndarray,
    eps: float,
    statistics: tuple[cupy.ndarray, cupy.ndarray] | None,
    residual: cupy.ndarray | None,
    relu: bool,
) -> tuple[cupy.ndarray, cupy.ndarray, cupy.ndarray, _Saved]:
    gamma, beta = cupy.ascontiguousarray(gamma), cupy.ascontiguousarray(beta)
    y, reserve = empty_image(x.shape, x.dtype), None
    if statistics is not None:  # only a scale and a shift, and cuDNN has no gradient for it
        mean, variance = statistics[0].copy(), statistics[1].copy()
        inverse_std = (variance + eps) ** -0.5
        scale = gamma * inverse_std
        finish(x, y, scale, beta - scale * mean, residual, relu)
    else:
        plan = _plan(x.device.id, x.shape, x.dtype.name)
        mean, inverse_std = cupy.empty_like(gamma), cupy.empty_like(gamma)
        space, reserve = workspace(plan.forward_bytes), workspace(plan.reserve_bytes)
        call(
            "BatchNormalizationForwardTrainingEx",
            *(handle(), *_MODE, ONE, ZERO),
            *(plan.image, x.data.ptr, *_ABSENT, plan.image, y.data.ptr),
            *(plan.vector, gamma.data.ptr, beta.data.ptr),
            *(0.0, None, None),  # the running statistics are the node's business
            *(eps, mean.data.ptr, inverse_std.data.ptr, None),
            *(space.data.ptr, space.size, reserve.data.ptr, reserve.size),
        )
        variance = _variance(inverse_std, eps)
        finish(y, y, residual=residual, relu=relu)
    return y, mean, variance, _Saved(x, gamma, mean, inverse_std, eps, reserve, y if relu else None)


_variance = cupy.ElementwiseKernel(
    "float32 inverse_std, float32 eps",
    "float32 variance",
    "float v = 1 / (inverse_std * inverse_std) - eps; variance = v < 0 ? 0.0f : v",
    "cvfinetune_variance",
)


def normalize_gradients(
    gy: cupy.ndarray, saved: _Saved
) -> tuple[cupy.ndarray, cupy.ndarray, cupy.ndarray, cupy.ndarray]:
    x, gamma, mean, inverse_std, eps, reserve, y = saved
    if y is not None:
        gy = relu_gradient(gy, y)
    gx = empty_image(x.shape, x.dtype)
    if reserve is None:
        g_gamma = channel_sums((x - mean[:, None, None]) * gy) * inverse_std
        return finish(gy, gx, gamma * inverse_std), g_gamma, channel_sums(gy), gy
    plan = _plan(x.device.id, x.shape, x.dtype.name)
    g_gamma, g_beta = cupy.empty_like(gamma), cupy.empty_like(gamma)
    space = workspace(plan.backward_bytes)
    call(
        "BatchNormalizationBackwardEx",
        *(handle(), *_MODE, ONE, ZERO, ONE, ZERO),
        *(plan.image, x.data.ptr, *_ABSENT, plan.image, gy.data.ptr),
        *(*_ABSENT, plan.image, gx.data.ptr),
        *(plan.vector, gamma.data.ptr, None, g_gamma.data.ptr, g_beta.data.ptr),
        *(eps, mean.data.ptr, inverse_std.data.ptr, None),
        *(space.data.ptr, space.size, reserve.data.ptr, reserve.size),
    )
    return gx, g_gamma, g_beta, gy
