"""A convolution and its gradients, as matrix products. Images are NHWC, and filters KHWC."""

from typing import NamedTuple

import numpy as np


class Convolution(NamedTuple):
    pad: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    groups: int

    def output_shape(self, x_shape, w_shape):
        axes = zip(x_shape[1:3], w_shape[1:3], self.pad, self.stride, self.dilation, strict=True)
        sizes = [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, p, s, d in axes]
        return (x_shape[0], *sizes, w_shape[0])

    def forward(self, x, w, y_shape):
        y = self._patches(x, w.shape, y_shape) @ self._by_group(w).mT
        return y.transpose(1, 0, 2).reshape(y_shape)

    def filter_gradient(self, x, gy, w_shape):
        return (self._pixels(gy).mT @ self._patches(x, w_shape, gy.shape)).reshape(w_shape)

    def data_gradient(self, w, gy, x_shape):
        (n, height, width, channels), (top, left) = x_shape, self.pad
        padded = np.zeros((n, height + 2 * top, width + 2 * left, channels), gy.dtype)
        windows = self._windows(padded, w.shape, gy.shape)
        patches = (self._pixels(gy) @ self._by_group(w)).reshape(windows.shape)
        for row, column in np.ndindex(w.shape[1:3]):  # one at a time, since windows overlap
            windows[..., row, column, :] += patches[..., row, column, :]
        return padded[:, top : top + height, left : left + width]

    def _by_group(self, w):
        return w.reshape(self.groups, len(w) // self.groups, -1)

    def _pixels(self, y):
        """As (group, pixel, channel)."""
        return y.reshape(-1, self.groups, y.shape[3] // self.groups).transpose(1, 0, 2)

    def _patches(self, x, w_shape, y_shape):
        """As (group, output pixel, the values under the filter)."""
        if any(self.pad):
            x = np.pad(x, [(0, 0), *((pad, pad) for pad in self.pad), (0, 0)])
        windows = self._windows(x, w_shape, y_shape)
        return np.ascontiguousarray(windows).reshape(self.groups, -1, np.prod(w_shape[1:]))

    def _windows(self, padded, w_shape, y_shape):
        """A view as (group, image, row, column, filter row, filter column, channel)."""
        image, row, column, channel = padded.strides
        strides = (
            *(channel * w_shape[3], image, row * self.stride[0], column * self.stride[1]),
            *(row * self.dilation[0], column * self.dilation[1], channel),
        )
        shape = (self.groups, *y_shape[:3], *w_shape[1:])
        return np.lib.stride_tricks.as_strided(padded, shape, strides)
