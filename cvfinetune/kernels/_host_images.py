"""Channels-last images in the host's memory, as both back ends of the CPU hold them."""

import numpy as np

from cvfinetune.kernels._buffers import empty

_FLOAT32 = np.dtype(np.float32)


def nhwc(image: np.ndarray) -> np.ndarray:
    return image.transpose(0, 2, 3, 1)


def pixels(image: np.ndarray) -> np.ndarray:
    """A channels-last image as a matrix with one row for each pixel."""
    return nhwc(image).reshape(-1, image.shape[1])


def empty_image(shape: tuple[int, ...], dtype: np.dtype = _FLOAT32) -> np.ndarray:
    n, c, h, w = shape
    return empty((n, h, w, c), dtype).transpose(0, 3, 1, 2)


def dense(array: np.ndarray) -> np.ndarray:
    """The array in the form that a kernel can read: C-contiguous and aligned."""
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def batch_slices(n: int, elements_each: int, most: int = 2**22) -> list[slice]:
    """Cuts a batch into near-equal parts, whose temporary arrays stay near `most` elements."""
    parts = -(-n // max(most // elements_each, 1))
    step = -(-n // parts)
    return [slice(start, start + step) for start in range(0, n, step)]
