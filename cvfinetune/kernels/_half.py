"""Mixed precision: float16 products over float32 parameters. Outside it, nothing here casts."""

from typing import Any

import chainer
import chainer.functions as F
import numpy as np

from cvfinetune.kernels._precision import arithmetic


def is_on() -> bool:
    return arithmetic().precision == "mixed"


def narrow(x: Any) -> Any:
    return _cast(x, np.float32, np.float16)


def widen(x: Any) -> Any:
    return _cast(x, np.float16, np.float32)


def like(y: Any, x: Any) -> Any:
    """y in the precision of x, for code around a link that knows nothing of float16."""
    if not is_on():
        return y
    return narrow(y) if x.dtype == np.float16 else widen(y)


def _cast(x: Any, old: type, new: type) -> Any:
    return F.cast(x, new) if is_on() and x is not None and x.dtype == old else x


def convolve(x: Any, conv: chainer.Link) -> chainer.Variable:
    """conv(x) by Chainer's functions, in float32 from the bias on."""
    if conv.W.array is None:
        conv._initialize_params(x.shape[1])
    geometry = {name: getattr(conv, name) for name in ("stride", "pad", "dilate", "groups")}
    return _biased(F.convolution_2d(narrow(x), narrow(conv.W), **geometry), conv.b, axis=1)


def multiply(x: Any, link: chainer.Link, n_batch_axes: int = 1) -> chainer.Variable:
    """Likewise for an `L.Linear`."""
    if link.W.array is None:
        link._initialize_params(int(np.prod(x.shape[n_batch_axes:])))
    y = F.linear(narrow(x), narrow(link.W), n_batch_axes=n_batch_axes)
    return _biased(y, link.b, axis=n_batch_axes)


def _biased(y: chainer.Variable, b: Any, axis: int) -> chainer.Variable:
    # The gradient of a bias is a sum over every pixel, which float16 cannot hold.
    return widen(y) if b is None else F.bias(widen(y), widen(b), axis)
