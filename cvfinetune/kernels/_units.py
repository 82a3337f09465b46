"""The fused units: functions over ordinary links.

Each takes a fast path if its links are stock ones without hooks, and a back end covers the case.
Otherwise it calls its links.
"""

import contextlib
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from cvfinetune.kernels import _half, _links, _nodes
from cvfinetune.kernels._accelerate import ACCELERATED
from cvfinetune.kernels._activations import activate, drop_path, drops
from cvfinetune.kernels._backends import backend_for
from cvfinetune.kernels._protocol import Window
from cvfinetune.kernels._replays import is_hooked, replayed
from cvfinetune.kernels._statistics import thawed_class


@replayed
def conv_unit(
    x: Any,
    conv: chainer.Link,
    norm: Any = None,
    *,
    residual: Any = None,
    relu: bool = True,
    activation: str | None = None,
    drop: float = 0.0,
) -> chainer.Variable:
    """relu(norm(conv(x)) + residual), where each step after the first may be left out.

    An `activation`, named as for `activate`, takes the ReLU's place. In training, `drop` is the
    chance that an image gets the residual alone.

    In mixed precision the result is float16, but that of a convolution alone is as x is.
    """
    activation = activation or ("relu" if relu else None)
    if residual is not None and drops(drop):
        branch = drop_path(_conv_unit(x, conv, norm, None, relu=False), drop)
        with graph_if_needed([branch, residual]):
            y = branch + _half.narrow(residual)
        return activate(y, activation) if activation else y
    y = _conv_unit(x, conv, norm, residual, relu=activation == "relu")
    if activation not in (None, "relu"):
        return activate(y, activation)
    return _half.like(y, x) if norm is None and residual is None and not activation else y


def _conv_unit(x: Any, conv: Any, norm: Any, residual: Any, relu: bool) -> chainer.Variable:
    stock = _is_stock(conv, L.Convolution2D)
    if stock and (norm is None or _is_stock(norm, L.BatchNormalization)):
        y = _links.convolve(_half.narrow(x), conv, norm, _half.narrow(residual), relu)
        if y is not None:
            return y
    with graph_if_needed([x, residual], conv, norm):
        y = _half.convolve(x, conv) if stock and _half.is_on() else conv(_half.widen(x))
        return _links.finish_by_link(y, norm, residual, relu)


def max_pool(
    x: Any, ksize: Any, stride: Any, pad: Any = 0, cover_all: bool = False
) -> chainer.Variable:
    """As `F.max_pooling_2d`, but `cover_all` is off unless asked for."""
    size, step, border = map(_links.pair, (ksize, ksize if stride is None else stride, pad))
    window = Window(size, step, border, cover_all=bool(cover_all))
    image = _links.plain_image(x)
    if image is not None and _links.fits(window, image.shape):
        backend = backend_for("max_pool", image)
        if backend is not None:
            return _nodes.MaxPooling(backend, window).run(x=x)
    with graph_if_needed([x]):
        return F.max_pooling_2d(x, ksize, stride, pad, cover_all)


def global_average_pool(x: Any) -> chainer.Variable:
    """The mean of each channel: (N, C, H, W) gives (N, C), in float32."""
    with graph_if_needed([x]):
        return F.mean(F.cast(x, np.float32), axis=(2, 3))


def linear(x: Any, link: chainer.Link) -> chainer.Variable:
    """link(x), for an `L.Linear`. In mixed precision the product is float16, the result not."""
    stock = _is_stock(link, L.Linear)
    if stock and (y := _links.multiply(x, link)) is not None:
        return y
    with graph_if_needed([x], link):
        return _half.multiply(x, link) if stock and _half.is_on() else link(_half.widen(x))


def _is_stock(link: Any, cls: type) -> bool:
    return thawed_class(link) in (cls, ACCELERATED[cls]) and not is_hooked(link)


def graph_if_needed(inputs: list[Any], *links: Any) -> contextlib.AbstractContextManager[None]:
    """Chainer keeps a graph, and its arrays, even where nothing in it needs a gradient."""
    if not chainer.config.enable_backprop:
        return contextlib.nullcontext()
    for link in links:
        if isinstance(link, chainer.Link):
            inputs.extend(link.params())
        elif link is not None:  # a plain callable may hold parameters out of sight
            return contextlib.nullcontext()
    return chainer.using_config("enable_backprop", _nodes.needs_gradient(*inputs))
