"""Channels-last images, and copies, sums and products of strided arrays."""

import functools
import itertools

import numpy as np

from cvfinetune.kernels.onednn._buffers import empty
from cvfinetune.kernels.onednn._library import (
    ADD,
    INFERENCE,
    RELU,
    RELU_FROM_OUTPUT,
    RELU_PARAMETERS,
    TRAINING,
    Bfloat16,
    Chosen,
    Layout,
    primitive,
)


def nhwc(image: np.ndarray) -> np.ndarray:
    return image.transpose(0, 2, 3, 1)


def pixels(image: np.ndarray) -> np.ndarray:
    """A channels-last image as a matrix with one row for each pixel."""
    return nhwc(image).reshape(-1, image.shape[1])


def image_layout(shape: tuple[int, ...]) -> Layout:
    _, c, h, w = shape
    return Layout(shape, (h * w * c, 1, w * c, c))


def empty_image(shape: tuple[int, ...]) -> np.ndarray:
    n, c, h, w = shape
    return empty((n, h, w, c)).transpose(0, 3, 1, 2)


def empty_matrix(shape: tuple[int, ...]) -> np.ndarray:
    """A matrix, or a stack of them, whose columns don't crowd into a few sets of the cache.

    Where rows are a multiple of 1 KB apart, a product over them runs at as little as half speed.
    """
    *outer, length = shape
    return empty((*outer, length + 16 * (length % 256 == 0)))[..., :length]


def staggered(matrix: np.ndarray) -> np.ndarray:
    """The matrix, copied into an `empty_matrix` where that gains more than the copy costs."""
    if matrix.shape[-1] % 512:
        return matrix
    result = empty_matrix(matrix.shape)
    copy(matrix, result)
    return result


def dense(array: np.ndarray) -> np.ndarray:
    """The array in the form that a kernel can read: C-contiguous and aligned."""
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def native(image: np.ndarray) -> np.ndarray:
    if nhwc(image).flags.c_contiguous and image.flags.aligned:
        return image
    result = empty_image(image.shape)
    copy(image, result)
    return result


def copy(source: np.ndarray, target: np.ndarray) -> None:
    layout = Layout.of(source)
    if source.size and source.flags.aligned and _nested(layout):
        primitive("reorder", layout, Layout.of(target))(src=source, dst=target)
    else:
        target[...] = source


@functools.lru_cache(maxsize=1024)
def _nested(layout: Layout) -> bool:
    """oneDNN takes only positive strides, each of which spans all the smaller axes in full."""
    axes = sorted((s, n) for s, n in zip(layout.strides or (), layout.shape, strict=True) if n > 1)
    return all(s * n <= outer for (s, n), (outer, _) in itertools.pairwise([(1, 1), *axes]))


def arrange(source: np.ndarray, layout: Chosen, target: np.ndarray | None = None) -> np.ndarray:
    """The source's values, in a flat array with the layout that a primitive chose."""
    target = empty((layout.size,)) if target is None else target
    primitive("reorder", Layout.of(source), layout)(src=source, dst=target)
    return target


def finish(image: np.ndarray, addend: np.ndarray | None, relu: bool = False) -> None:
    """image = relu(image + addend), in place and in at most one pass."""
    flat = Layout((image.size,), (1,))
    if addend is not None:
        add = primitive("binary", ADD, flat, flat, flat, then=("relu",) * relu)
        add(src=image, src1=addend, dst=image)
    elif relu:
        rectify = primitive("eltwise_forward", INFERENCE, RELU, flat, flat, *RELU_PARAMETERS)
        rectify(src=image, dst=image)


def relu_gradient(gy: np.ndarray, y: np.ndarray) -> np.ndarray:
    flat, gx = Layout((y.size,), (1,)), empty_image(y.shape)
    forward = primitive("eltwise_forward", TRAINING, RELU_FROM_OUTPUT, flat, flat, 0.0, 0.0)
    backward = primitive("eltwise_backward", RELU_FROM_OUTPUT, flat, flat, flat, 0.0, 0.0, forward)
    backward(dst=y, diff_dst=gy, diff_src=gx)
    return gx


def matmul(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    bias: np.ndarray | None = None,
    then: tuple[str, ...] = (),
) -> None:
    """out = a @ b + bias, for matrices or stacks of them with contiguous rows or columns."""
    bias_layout = None if bias is None else Layout.of(bias)
    product = primitive(
        "matmul", Layout.of(a), Layout.of(b), bias_layout, Layout.of(out), then=then
    )
    product(src=a, weights=b, bias=bias, dst=out)


def matrix_product(
    a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None, bfloat16: bool = False
) -> np.ndarray:
    """With `bfloat16` the factors are rounded to that. Sums are float32 either way."""
    a, b = (dense(m.T).T if m.flags.f_contiguous else dense(m) for m in (a, b))
    out = empty((len(a), b.shape[1]))
    bias = None if bias is None else dense(bias)[None]
    if bfloat16:
        layouts = Bfloat16(Layout.of(a)), Bfloat16(Layout.of(b))
        product = primitive(
            "matmul", *layouts, None if bias is None else Layout.of(bias), Layout.of(out)
        )
        rounded = arrange(a, product.chosen("src")), arrange(b, product.chosen("weights"))
        product(src=rounded[0], weights=rounded[1], bias=bias, dst=out)
    else:
        matmul(a, b, out, bias)
    return out


def channel_sums(image: np.ndarray) -> np.ndarray:
    rows = pixels(image)
    return matrix_product(np.ones((1, len(rows)), np.float32), rows)[0]


def batch_slices(n: int, elements_each: int) -> list[slice]:
    """Cuts a batch into near-equal parts, whose temporary arrays stay near 16 MB."""
    parts = -(-n // max(2**22 // elements_each, 1))
    step = -(-n // parts)
    return [slice(start, start + step) for start in range(0, n, step)]
