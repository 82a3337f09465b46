"""The steps of a transformer. See `_transformer_nodes.TokenBackend`."""

from typing import Any

import numpy as np

from cvfinetune.kernels._precision import arithmetic
from cvfinetune.kernels.onednn._arrays import dense, finish, matmul, matrix_product, pixels
from cvfinetune.kernels.onednn._buffers import empty
from cvfinetune.kernels.onednn._convolution import _POINTWISE, convolve
from cvfinetune.kernels.onednn._library import (
    BACKWARD,
    SCALE_AND_SHIFT,
    TRAINING,
    Layout,
    Primitive,
    has_bfloat16,
    primitive,
)

_SOFTMAX = 0x30000
_FEW_TOKENS = 512

_SavedNorm = tuple[dict[str, np.ndarray], float]


def _layer_norm(x: np.ndarray, eps: float) -> Primitive:
    rows = Layout.of(x)
    return primitive(
        "layer_normalization_forward", TRAINING, rows, rows, None, eps, SCALE_AND_SHIFT
    )


def layer_norm(
    x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, eps: float, narrow: bool
) -> tuple[np.ndarray, _SavedNorm]:
    x, y = dense(x), empty(x.shape)
    mean, variance = empty((2, len(x)))
    shared = {"src": x, "mean": mean, "variance": variance}
    shared |= {"scale": dense(gamma), "shift": dense(beta)}
    _layer_norm(x, eps)(dst=y, **shared)
    return y, (shared, eps)


def layer_norm_gradients(
    gy: np.ndarray, saved: _SavedNorm, plus: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    shared, eps = saved
    rows, hint = Layout.of(shared["src"]), _layer_norm(shared["src"], eps)
    backward = primitive(
        "layer_normalization_backward", BACKWARD, rows, rows, rows, None, eps, SCALE_AND_SHIFT, hint
    )
    gx, g_gamma, g_beta = empty(gy.shape), empty(gy.shape[1:]), empty(gy.shape[1:])
    backward(diff_dst=dense(gy), diff_src=gx, diff_scale=g_gamma, diff_shift=g_beta, **shared)
    return gx if plus is None else np.add(gx, plus, out=gx), g_gamma, g_beta


def factor(matrix: np.ndarray, kept: dict[Any, Any] | None = None) -> np.ndarray:
    return matrix


def project(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None = None,
    residual: np.ndarray | None = None,
    kept: dict[Any, Any] | None = None,
    narrow: bool = False,
) -> np.ndarray:
    if arithmetic().precision == "bf16" and has_bfloat16():
        y = matrix_product(x, w, b, bfloat16=True)
    elif kept is not None and len(x) <= _FEW_TOKENS:
        # A matrix product packs w at every call. A 1x1 convolution keeps it packed.
        image, filters = dense(x).T[None, :, None], w.T[:, :, None, None]
        y = pixels(convolve(image, filters, b, _POINTWISE, None, False, kept))
    else:
        y = matrix_product(x, w, b)
    finish(y, None if residual is None else dense(residual))
    return y


def column_sums(x: np.ndarray) -> np.ndarray:
    return matrix_product(np.ones((1, len(x)), np.float32), x)[0]


def attend(packed: np.ndarray, training: bool) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """One image at a time, so that its weights stay in the cache. Heads are strided views."""
    packed = dense(packed)
    n, length, _, heads, size = packed.shape
    y = empty((n, length, heads, size))
    weights = empty((n if training else 1, heads, length, length))
    rows = Layout((heads * length, length), (length, 1))
    softmax = primitive("softmax_forward", TRAINING, _SOFTMAX, rows, rows, 1)
    for index, (q, k, v) in enumerate(_by_head(packed)):
        scores = weights[index % len(weights)]
        matmul(np.multiply(q, size**-0.5, order="C"), k.mT, scores)
        softmax(src=scores, dst=scores)
        matmul(scores, v, y[index].swapaxes(0, 1))
    return y, (packed, weights, y)


def attend_gradient(gy: np.ndarray, saved: tuple[np.ndarray, ...]) -> np.ndarray:
    packed, weights, y = saved
    g_packed, g_scores = empty(packed.shape), empty(weights.shape[1:])
    images = _by_head(packed), _by_head(g_packed), weights, dense(gy).swapaxes(1, 2), y
    for (q, k, v), (gq, gk, gv), scores, g, mixed in zip(*images, strict=True):
        matmul(scores.mT, g, gv)
        scaled = np.multiply(g, packed.shape[-1] ** -0.5, order="C")  # for both gq and gk
        matmul(scaled, v.mT, g_scores)
        # The softmax's gradient. oneDNN 3.2 has only its slow reference kernel for that on AVX2.
        g_scores -= np.einsum("hts,ths->ht", scaled, mixed)[..., None]
        g_scores *= scores
        matmul(g_scores, k, gq)
        matmul(g_scores.mT, q, gk)
    return g_packed


def _by_head(packed: np.ndarray) -> np.ndarray:
    return packed.transpose(0, 2, 3, 1, 4)
