"""The steps of a transformer. See `_transformer_nodes.TokenBackend`."""

from typing import Any

import numpy as np

from cvfinetune.kernels._buffers import empty
from cvfinetune.kernels._host_images import dense
from cvfinetune.kernels.portable._activations import activate
from cvfinetune.kernels.portable._arrays import blocks, column_sums, matrix_product

_SavedNorm = tuple[np.ndarray, ...]


def layer_norm(
    x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, eps: float, narrow: bool
) -> tuple[np.ndarray, _SavedNorm]:
    x, y, width = dense(x), empty(x.shape), x.shape[1]
    means, inverses = empty((2, len(x), 1))
    for block, mean, inverse, result in blocks(x, means, inverses, y):
        mean[:, 0] = column_sums(block.T) / width
        np.subtract(block, mean, out=result)
        inverse[:, 0] = (np.vecdot(result, result) / width + eps) ** -0.5
        np.multiply(result, inverse, out=result)
        np.multiply(result, gamma, out=result)
        np.add(result, beta, out=result)
    return y, (x, means, inverses, gamma)


def layer_norm_gradients(
    gy: np.ndarray, saved: _SavedNorm, plus: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, means, inverses, gamma = saved
    gy, gx, g_gamma = dense(gy), empty(x.shape), np.zeros_like(gamma)
    shares = gamma / len(gamma)
    for block, g, mean, inverse, added, result in blocks(x, gy, means, inverses, plus, gx):
        normal = (block - mean) * inverse
        g_gamma += column_sums(along := normal * g)
        normal *= (along @ shares)[:, None]
        normal += (g @ shares)[:, None]
        np.multiply(g, gamma, out=result)
        np.subtract(result, normal, out=result)
        np.multiply(result, inverse, out=result)
        if added is not None:
            np.add(result, added, out=result)
    return gx, g_gamma, column_sums(gy)


def factor(matrix: np.ndarray, kept: Any = None) -> np.ndarray:
    return matrix


def project(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None = None,
    residual: np.ndarray | None = None,
    kept: Any = None,
    narrow: bool = False,
) -> np.ndarray:
    y = matrix_product(x, w, b)
    if residual is not None:
        y += residual
    return y


def project_frozen(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None,
    residual: np.ndarray | None,
    kept: Any,
    narrow: bool,
    activation: str | None,
    one_sided: bool,
) -> np.ndarray:
    y = project(x, w, b, residual)
    return activate(y, activation, out=y) if activation else y


def attend(packed: np.ndarray, training: bool) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """One head at a time. Its weights have a column for each query, which NumPy reduces fast."""
    packed = dense(packed)
    n, length, _, heads, size = packed.shape
    y, kept = empty((n, length, heads, size)), empty((n * heads if training else 1, length, length))
    for index, (image, head) in enumerate(np.ndindex(n, heads)):
        (q, k, v), weights = packed[image, :, :, head].swapaxes(0, 1), kept[index % len(kept)]
        np.matmul(k, (q * size**-0.5).T, out=weights)
        weights -= weights.max(0)
        np.exp(weights, out=weights)
        weights *= 1 / column_sums(weights)
        np.matmul(weights.T, v, out=y[image, :, head])
    return y, (packed, kept, y)


def attend_gradient(gy: np.ndarray, saved: tuple[np.ndarray, ...]) -> np.ndarray:
    packed, kept, y = saved
    gy, g_packed, g_scores = dense(gy), empty(packed.shape), empty(kept.shape[1:])
    n, _, heads, size = y.shape
    for weights, (image, head) in zip(kept, np.ndindex(n, heads), strict=True):
        (q, k, v), (gq, gk, gv) = (a[image, :, :, head].swapaxes(0, 1) for a in (packed, g_packed))
        np.matmul(weights, gy[image, :, head], out=gv)
        scaled = gy[image, :, head] * size**-0.5
        np.matmul(v, scaled.T, out=g_scores)
        g_scores -= np.vecdot(scaled, y[image, :, head])
        g_scores *= weights
        np.matmul(g_scores.T, k, out=gq)
        np.matmul(g_scores, q, out=gk)
    return g_packed
