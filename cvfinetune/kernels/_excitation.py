"""Squeeze-and-excitation: each channel is scaled by a function of all channels' means."""

from typing import Any

import chainer
import chainer.functions as F

from cvfinetune.kernels import _half, _links, _nodes
from cvfinetune.kernels._activations import activate, channels_first, channels_last
from cvfinetune.kernels._backends import backend_for
from cvfinetune.kernels._units import graph_if_needed, linear


def excitation_unit(
    x: Any, reduce: chainer.Link, expand: chainer.Link, activation: str, gate: str
) -> chainer.Variable:
    """x * gate(expand(activation(reduce(the mean of each channel)))), for two `L.Linear`."""

    def scales(means: Any) -> chainer.Variable:
        return activate(linear(activate(linear(means, reduce), activation), expand), gate)

    image = _links.plain_image(x)
    if image is not None and (backend := backend_for("scale_channels", image)) is not None:
        means = _nodes.ChannelMeans(backend).run(x=x)
        return _nodes.ScaledChannels(backend).run(x=x, scales=scales(means))
    with graph_if_needed([x], reduce, expand):
        pixels = _half.widen(channels_last(x))  # the gradient of a scale sums over them all
        y = pixels * F.reshape(scales(F.mean(pixels, axis=(1, 2))), (len(x), 1, 1, -1))
        return channels_first(_half.like(y, x))
