"""The unit of Inception's pooling branches."""

import functools
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L

from cvfinetune.kernels import _links
from cvfinetune.kernels._units import _is_stock, conv_unit


def pooled_conv_unit(x: Any, conv: chainer.Link, norm: chainer.Link) -> chainer.Variable:
    """`conv_unit` of the 3x3 mean around each pixel, in which the padding counts."""
    is_stock = _is_stock(conv, L.Convolution2D) and _is_stock(norm, L.BatchNormalization)
    # A pointwise convolution commutes with the mean, and leaves it far fewer channels.
    if is_stock and _is_pointwise(conv):
        y = _links.convolve(x, conv, None, None, relu=False)
        if y is not None:
            return conv_unit(y, _box_filter(y.shape[1], y.device.name), norm)
    return conv_unit(F.average_pooling_2d(x, 3, 1, 1), conv, norm)


def _is_pointwise(conv: chainer.Link) -> bool:
    geometry = tuple(map(_links.pair, (conv.ksize, conv.stride, conv.pad)))
    return conv.b is None and geometry == ((1, 1), (1, 1), (0, 0))


@functools.lru_cache(maxsize=64)
def _box_filter(channels: int, device: str) -> chainer.Link:
    box = L.Convolution2D(channels, channels, 3, 1, 1, True, 1 / 9, groups=channels)
    box.to_device(device)
    box.W = chainer.Variable(box.W.array, requires_grad=False)
    return box
