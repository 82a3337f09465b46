"""Self-attention, one image at a time, so that its weights stay in the cache.

Heads are strided views. In bfloat16 the softmax still reads float32.
"""

import functools

import numpy as np

from cvfinetune.kernels._buffers import empty
from cvfinetune.kernels._host_images import dense
from cvfinetune.kernels.onednn._arrays import matmul, typed
from cvfinetune.kernels.onednn._library import BFLOAT16, TRAINING, Layout, Primitive, primitive

_SOFTMAX = 0x30000


def _softmax(scores: np.ndarray, weights: np.ndarray) -> Primitive:
    rows = (Layout.of(each.reshape(-1, each.shape[-1])) for each in (scores, weights))
    return primitive("softmax_forward", TRAINING, _SOFTMAX, *rows, 1)


@functools.lru_cache(maxsize=64)
def _as_array(scale: float) -> np.ndarray:
    return np.array([scale], np.float32)


def _scaled_product(a: np.ndarray, b: np.ndarray, out: np.ndarray, scale: float) -> None:
    layouts = Layout.of(a), Layout.of(b), None, Layout.of(out)
    product = primitive("matmul", *layouts, then=(("scales", "src", 0),))
    product(src=a, src_scale=_as_array(scale), weights=b, dst=out)


def attend(packed: np.ndarray, training: bool) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    packed = dense(packed)
    n, length, _, heads, size = packed.shape
    y = empty((n, length, heads, size), packed.dtype)
    kept = empty((n if training else 1, heads, length, length), packed.dtype)
    wide = empty(kept.shape[1:]) if packed.dtype == BFLOAT16 else None
    for index, (q, k, v) in enumerate(_by_head(packed)):
        weights = kept[index % len(kept)]
        _scaled_product(q, k.mT, scores := weights if wide is None else wide, size**-0.5)
        _softmax(scores, weights)(src=scores, dst=weights)
        matmul(weights, v, y[index].swapaxes(0, 1))
    return y, (packed, kept, y)


def attend_gradient(gy: np.ndarray, saved: tuple[np.ndarray, ...]) -> np.ndarray:
    packed, kept, y = saved
    g_packed, g_scores = empty(packed.shape, y.dtype), empty(kept.shape[1:], y.dtype)
    gy, scale = typed(dense(gy), y.dtype).swapaxes(1, 2), packed.shape[-1] ** -0.5
    images = _by_head(packed), _by_head(g_packed), kept, gy, y
    for (q, k, v), (gq, gk, gv), weights, g, mixed in zip(*images, strict=True):
        matmul(weights.mT, g, gv)
        if y.dtype == BFLOAT16:
            _scaled_product(g, v.mT, g_scores, scale)  # for both gq and gk
            hint = _softmax(weights, weights)
            backward = primitive("softmax_backward", _SOFTMAX, *[hint.chosen("dst")] * 3, 1, hint)
            backward(dst=weights, diff_dst=g_scores, diff_src=g_scores)
        else:  # on AVX2, oneDNN 3.2 has only its slow reference kernel for the softmax's gradient
            matmul(scaled := np.multiply(g, scale, order="C"), v.mT, g_scores)
            g_scores -= np.einsum("hts,ths->ht", scaled, mixed)[..., None]
            g_scores *= weights
        matmul(g_scores, k, gq)
        matmul(g_scores.mT, q, gk)
    return g_packed


def _by_head(packed: np.ndarray) -> np.ndarray:
    return packed.transpose(0, 2, 3, 1, 4)
