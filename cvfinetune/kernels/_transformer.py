"""The units of a transformer. Tokens have the shape (N, T, width)."""

from typing import Any

import chainer
import chainer.functions as F

from cvfinetune.kernels._units import _graph_if_needed


def layer_norm(x: Any, norm: chainer.Link) -> chainer.Variable:
    """norm(x) for each token, for an `L.LayerNormalization`."""
    with _graph_if_needed([x], norm):
        return F.reshape(norm(_rows(x)), x.shape)


def attention_unit(
    x: Any, norm: chainer.Link, qkv: chainer.Link, out: chainer.Link, heads: int, scale: Any = None
) -> chainer.Variable:
    """x + scale * out(self-attention(qkv(norm(x)))), where qkv gives queries, keys and values."""
    with _graph_if_needed([x, scale], norm, qkv, out):
        n, length, _ = x.shape
        packed = F.reshape(qkv(norm(_rows(x))), (n, length, 3, heads, -1))
        q, k, v = F.separate(F.transpose(packed, (2, 0, 3, 1, 4)))
        weights = F.softmax(F.matmul(q * q.shape[-1] ** -0.5, k, transb=True), axis=3)
        mixed = F.transpose(F.matmul(weights, v), (0, 2, 1, 3))
        return _residual(x, out(F.reshape(mixed, (n * length, -1))), scale)


def mlp_unit(
    x: Any,
    norm: chainer.Link,
    up: chainer.Link,
    down: chainer.Link,
    scale: Any = None,
    *,
    gated: bool = False,
) -> chainer.Variable:
    """x + scale * down(gelu(up(norm(x)))). If `gated`, silu of up's first half gates its second."""
    with _graph_if_needed([x, scale], norm, up, down):
        hidden = up(norm(_rows(x)))
        if gated:
            gate, value = F.split_axis(hidden, 2, axis=1)
            hidden = gate * F.sigmoid(gate) * value
        else:
            hidden = hidden * (F.erf(hidden * 0.5**0.5) + 1) * 0.5
        return _residual(x, down(hidden), scale)


def _rows(x: Any) -> chainer.Variable:
    return F.reshape(x, (-1, x.shape[-1]))


def _residual(x: Any, rows: chainer.Variable, scale: Any) -> chainer.Variable:
    return F.reshape(rows if scale is None else rows * scale, x.shape) + x
