"""Stock links on a back end. Each function gives None for a case that it does not cover."""

import functools
from typing import Any

import chainer
import chainer.functions as F

from cvfinetune.kernels import _nodes
from cvfinetune.kernels._backends import backend_for
from cvfinetune.kernels._fixed_weights import kept_for
from cvfinetune.kernels._protocol import Pair, Window
from cvfinetune.kernels._statistics import statistics_frozen


def pair(value: Any) -> Pair:
    first, second = value if hasattr(value, "__getitem__") else (value, value)
    return int(first), int(second)


@functools.lru_cache(maxsize=1024)
def fits(window: Window, image_shape: tuple[int, ...]) -> bool:
    """Whether there is an output, and the window always touches the image."""
    sizes = window.output_size(image_shape)
    axes = zip(image_shape[2:], sizes, window.extent(), window.stride, window.pad, strict=True)
    return all(
        size > 0 and 0 <= pad < extent <= n + 2 * pad and (size - 1) * stride - pad < n
        for n, size, extent, stride, pad in axes
    )


def convolve(
    x: chainer.Variable, conv: chainer.Link, norm: Any, residual: Any, relu: bool
) -> chainer.Variable | None:
    """relu(norm(conv(x)) + residual)"""
    if x.ndim != 4 or x.layout is not None or conv.W.layout is not None:
        return None
    if conv.W.array is None:
        conv._initialize_params(x.shape[1])
    w, b = conv.W, conv.b
    window = Window(w.shape[2:], pair(conv.stride), pair(conv.pad), pair(conv.dilate), conv.groups)
    if x.shape[1] != w.shape[1] * window.groups or not fits(window, x.shape):
        return None
    shape = (len(x), len(w), *window.output_size(x.shape))
    if residual is not None and not _alike(chainer.as_array(residual), x.array, shape):
        return None
    if (b is not None and b.shape != (len(w),)) or (norm is not None and not _ready(norm, shape)):
        return None
    backend = backend_for("convolve", x.array, *_arrays(w, b), *_norm_arrays(norm))
    if backend is None:
        return None

    if norm is not None and not _fixed(norm):
        y = _nodes.Convolution(backend, window, relu=False).run(x=x, w=w, b=b)
        node = _nodes.Normalization(backend, norm, fixed=False, relu=relu)
        return node.run(x=y, gamma=norm.gamma, beta=norm.beta, residual=residual)

    parameters = (w, b) if norm is None else (w, b, norm.gamma, norm.beta)
    kept = None if _nodes.needs_gradient(*parameters) else kept_for(conv, norm)
    if kept:
        w, b = kept["folded"]
    elif norm is not None:
        w, b = _fold(w, b, norm)
    if kept is not None:
        kept["folded"] = w, b
    return _nodes.Convolution(backend, window, relu, kept).run(x=x, w=w, b=b, residual=residual)


def normalize(x: chainer.Variable, norm: chainer.Link) -> chainer.Variable | None:
    if x.ndim != 4 or x.layout is not None or not _ready(norm, x.shape):
        return None
    backend = backend_for("normalize", x.array, *_norm_arrays(norm))
    if backend is None:
        return None
    node = _nodes.Normalization(backend, norm, _fixed(norm), relu=False)
    return node.run(x=x, gamma=norm.gamma, beta=norm.beta)


def multiply(x: chainer.Variable, link: chainer.Link) -> chainer.Variable | None:
    if x.ndim < 2 or x.size == 0:
        return None
    width = x.size // len(x)
    if link.W.array is None:
        link._initialize_params(width)
    if link.W.shape[1] != width or (link.b is not None and link.b.shape != (len(link.W),)):
        return None
    backend = backend_for("linear", x.array, *_arrays(link.W, link.b))
    if backend is None:
        return None
    return _nodes.Linear(backend).run(x=F.reshape(x, (len(x), width)), w=link.W, b=link.b)


def _fold(w: Any, b: Any, norm: chainer.Link) -> tuple[Any, Any]:
    """The filter and bias that also normalise by the running statistics. Gradients flow."""
    scale = norm.gamma * (norm.avg_var + float(norm.eps)) ** -0.5
    centre = -norm.avg_mean if b is None else b - norm.avg_mean
    return w * F.reshape(scale, (-1, 1, 1, 1)), norm.beta + scale * centre


def _alike(array: Any, x: Any, shape: tuple[int, ...]) -> bool:
    return type(array) is type(x) and (array.shape, array.dtype) == (shape, x.dtype)


def _fixed(norm: chainer.Link) -> bool:
    return statistics_frozen(norm) or not chainer.config.train


def _ready(norm: chainer.Link, image_shape: tuple[int, ...]) -> bool:
    """Whether the link normalises each channel of such images, and has gamma and beta."""
    if norm.gamma is None or norm.beta is None or norm.axis not in (None, (0, 2, 3)):
        return False
    if norm.avg_mean is None:
        norm._initialize_params(image_shape[1:2])
    return all(array.shape == image_shape[1:2] for array in _norm_arrays(norm))


def _norm_arrays(norm: Any) -> list[Any]:
    return [] if norm is None else _arrays(norm.gamma, norm.beta, norm.avg_mean, norm.avg_var)


def _arrays(*values: Any) -> list[Any]:
    return [chainer.as_array(value) for value in values]
