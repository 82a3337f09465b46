"""Blocks of arrays, and the sums and products that need little else."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cvfinetune.kernels._buffers import empty
from cvfinetune.kernels._host_images import dense, empty_image, nhwc, pixels

BLOCK = 2**15  # elements; a few such arrays fit into a core's own cache
_WIDE_ROW = 2048


def blocks(*matrices: Any) -> Iterator[list[Any]]:
    """The same few rows of each matrix. None stays None."""
    rows, width = matrices[0].shape
    for start in range(0, rows, step := max(BLOCK // width, 1)):
        yield [None if each is None else each[start : start + step] for each in matrices]


class Rows:
    """Views images with several pixels in a row, since NumPy pays for each row that it begins."""

    def __init__(self, image: np.ndarray) -> None:
        self.channels, self.count = image.shape[1], image.size // image.shape[1]
        most = max(_WIDE_ROW // self.channels, 1)
        self._each = next(n for n in range(most, 0, -1) if self.count % n == 0)
        self.width = self._each * self.channels

    def blocks(self, *images: np.ndarray | None) -> Iterator[list[Any]]:
        return blocks(*(x if x is None else nhwc(x).reshape(-1, self.width) for x in images))

    def spread(self, vector: np.ndarray) -> np.ndarray:
        """A number for each channel, as one for each column."""
        return np.tile(vector.astype(np.float32), self._each)

    def gathered(self, sums: np.ndarray) -> np.ndarray:
        """The sums of the columns, as those of the channels."""
        return sums.reshape(-1, self.channels).sum(0)


def native(image: np.ndarray) -> np.ndarray:
    if nhwc(image).flags.c_contiguous and image.flags.aligned:
        return image
    result = empty_image(image.shape)
    result[...] = image
    return result


def readable(x: np.ndarray) -> np.ndarray:
    return native(x) if x.ndim == 4 else dense(x)


def like(x: np.ndarray) -> np.ndarray:
    return (empty_image if x.ndim == 4 else empty)(x.shape)


def add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.add(a, b, out=like(a))


def rectify(block: np.ndarray) -> None:
    np.maximum(block, np.zeros(block.shape[1], np.float32), out=block)  # faster than beside 0


def relu_gradient(gy: np.ndarray, y: np.ndarray) -> np.ndarray:
    gx = like(y)
    for g, output, result in Rows(y).blocks(gy, y, gx):
        np.multiply(g, output > 0, out=result)
    return gx


def matrix_product(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    a, b = (m if m.flags.f_contiguous else dense(m) for m in (a, b))  # or BLAS is not used
    y = np.matmul(a, b, out=empty((len(a), b.shape[1])))
    if bias is not None:
        y += bias
    return y


def column_sums(x: np.ndarray) -> np.ndarray:
    return np.ones(len(x), np.float32) @ x


def channel_sums(image: np.ndarray) -> np.ndarray:
    return column_sums(pixels(image))


def _by_image(image: np.ndarray) -> np.ndarray:
    return nhwc(image).reshape(len(image), -1, image.shape[1])


def channel_means(x: np.ndarray) -> np.ndarray:
    area = x[0, 0].size
    return np.full(area, 1 / area, np.float32) @ _by_image(x)


def channel_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("npc,npc->nc", _by_image(a), _by_image(b))


def scale_channels(x: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return np.multiply(x, scales[:, :, None, None], out=like(x))


def shift_channels(x: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    return np.add(x, shifts[:, :, None, None], out=like(x))
