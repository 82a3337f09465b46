"""Activation functions by name, and the random dropping of residual branches."""

from collections.abc import Callable
from typing import Any

import chainer
import chainer.functions as F
import numpy as np

from cvfinetune.errors import UserError, nearest
from cvfinetune.kernels import _half, _nodes
from cvfinetune.kernels._backends import backend_for
from cvfinetune.kernels._rounded import outline
from cvfinetune.kernels._transformer_nodes import Gelu

_Function = Callable[[Any], chainer.Variable]


def _hard_sigmoid(x: Any) -> chainer.Variable:
    return F.relu6(x + 3) * (1 / 6)  # Chainer's own has another slope


def _gelu(x: Any) -> chainer.Variable:
    x = _half.widen(x)
    return x * (F.erf(x * 0.5**0.5) + 1) * 0.5


def _gelu_tanh(x: Any) -> chainer.Variable:
    x, slope = _half.widen(x), (8 / np.pi) ** 0.5
    return x * F.sigmoid(x * (x * x * (0.044715 * slope) + slope))


ACTIVATIONS: dict[str, _Function] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "sigmoid": F.sigmoid,
    "hard_sigmoid": _hard_sigmoid,
    "silu": lambda x: x * F.sigmoid(x),
    "hard_swish": lambda x: x * _hard_sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "quick_gelu": lambda x: x * F.sigmoid(x * 1.702),
}


def activate(x: Any, name: str) -> chainer.Variable:
    """An activation function, of images or of rows.

    The names are relu, relu6, sigmoid, hard_sigmoid, silu, hard_swish, gelu, gelu_tanh and
    quick_gelu.
    """
    if name not in ACTIVATIONS:
        raise UserError(f"There is no activation {name!r}. {nearest(name, ACTIVATIONS)}")
    array = outline(x)
    if (backend := backend_for("activate", array)) is not None:
        return _nodes.Activation(backend, name).run(x=x)
    with chainer.using_config("enable_backprop", _nodes.needs_gradient(x)):
        if name == "gelu" and array.ndim == 2 and (backend := backend_for("gelu", array)):
            return Gelu(backend).run(x=x)
        if array.ndim == 4 and not isinstance(array, np.ndarray):
            # CuPy's results are C-contiguous, so only this way do they stay channels-last.
            return channels_first(ACTIVATIONS[name](channels_last(x)))
        return ACTIVATIONS[name](chainer.as_variable(x))


def channels_last(x: Any) -> chainer.Variable:
    """(N, C, H, W) as (N, H, W, C), which for the result of a unit is a contiguous view."""
    return F.transpose(x, (0, 2, 3, 1))


def channels_first(x: Any) -> chainer.Variable:
    return F.transpose(x, (0, 3, 1, 2))


def drops(rate: float) -> bool:
    return bool(rate) and chainer.config.train


def drop_path(branch: Any, rate: float) -> Any:
    """In training: zero for each example with the chance `rate`, and scaled up for the others."""
    if not drops(rate):
        return branch
    xp = chainer.backend.get_array_module(branch)
    ones = xp.ones((len(branch), *[1] * (branch.ndim - 1)), np.float32)
    return branch * F.dropout(ones, rate).array.astype(branch.dtype)
