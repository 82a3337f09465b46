"""The fused units: functions over ordinary links."""

from typing import Any

import chainer
import chainer.functions as F
import numpy as np


def conv_unit(
    x: Any, conv: chainer.Link, norm: Any = None, *, residual: Any = None, relu: bool = True
) -> chainer.Variable:
    """relu(norm(conv(x)) + residual), where each step after the first may be left out."""
    y = conv(x)
    if norm is not None:
        y = norm(y)
    if residual is not None:
        y = y + residual
    return F.relu(y) if relu else y


def max_pool(
    x: Any, ksize: Any, stride: Any, pad: Any = 0, cover_all: bool = False
) -> chainer.Variable:
    """As `F.max_pooling_2d`, but `cover_all` is off unless asked for."""
    return F.max_pooling_2d(x, ksize, stride, pad, cover_all)


def global_average_pool(x: Any) -> chainer.Variable:
    """The mean of each channel: (N, C, H, W) gives (N, C), in float32."""
    return F.mean(F.cast(x, np.float32), axis=(2, 3))


def linear(x: Any, link: chainer.Link) -> chainer.Variable:
    """link(x), for an `L.Linear`."""
    return link(x)
