"""VGG-16 and VGG-19, as in the original Caffe release."""

import dataclasses
import functools
import math
import re
from typing import Any, ClassVar

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from cvfinetune import kernels
from cvfinetune.models._base import HEAD_INITIALIZER, Arrays, Model, Stage
from cvfinetune.models._families import register_by_class_name
from cvfinetune.models._resnet import CAFFE_PREPROCESSING

_WIDTHS = (64, 128, 256, 512, 512)
_GRID = 7  # the side of the map that fc6 takes


class _HeUniform(chainer.Initializer):
    """Draws in float32 and in place. Chainer's initializers need seconds for fc6 alone."""

    def __call__(self, array: np.ndarray) -> None:
        np.random.default_rng(np.random.randint(2**31)).random(dtype=np.float32, out=array)
        array -= 0.5
        array *= 2 * math.sqrt(6 / array[0].size)


class _VGG(Model):
    """At sizes other than 224 px, the last map is averaged to the 7 x 7 that fc6 takes."""

    depths: ClassVar[tuple[int, ...]]
    min_size = 17

    def __init__(self, n_classes: int = 1000, pooling: str = "g_avg") -> None:
        super().__init__()
        self.variant = "caffe"
        self.preprocessing = dataclasses.replace(
            CAFFE_PREPROCESSING, mean=(103.939, 116.779, 123.68)
        )
        initial, inputs = _HeUniform(np.float32), 3
        for names, width in zip(self._groups(), _WIDTHS, strict=True):
            for name in names:
                self.add_link(name, L.Convolution2D(inputs, width, 3, pad=1, initialW=initial))
                inputs = width
        with self.init_scope():
            self.fc6 = L.Linear(None, 4096, initialW=initial)
            self.fc7 = L.Linear(4096, 4096, initialW=initial)
            self.fc8 = L.Linear(4096, n_classes, initialW=HEAD_INITIALIZER)
        self.cleargrads()  # first, or Chainer would fill 400 MB of gradient for fc6 with NaN
        self.fc6._initialize_params(inputs * _GRID**2)
        self.set_pooling(pooling)

    def _groups(self) -> list[list[str]]:
        return [[f"conv{g}_{n + 1}" for n in range(d)] for g, d in enumerate(self.depths, 1)]

    def stages(self) -> list[Stage]:
        stages = []
        for group, names in enumerate(self._groups(), 1):
            for name in names:
                unit = functools.partial(kernels.conv_unit, conv=self[name])
                stages.append(Stage(name, unit, (name,)))
            stages.append(Stage(f"pool{group}", _halve))
        return [
            *stages,
            Stage("fc6", lambda x: _hidden(_to_grid(x), self.fc6), ("fc6",), "vector"),
            Stage("fc7", lambda x: _hidden(x, self.fc7), ("fc7",), "vector"),
            Stage("fc8", lambda x: kernels.linear(x, self.fc8), ("fc8",), "vector"),
        ]

    @classmethod
    def identify(cls, arrays: Arrays) -> str | None:
        layers = {match[0] for key in arrays if (match := re.match(r"conv\d_\d/", key))}
        return f"VGG-{len(layers) + 3}" if layers else None


def _halve(x: Any) -> Any:
    return kernels.max_pool(x, 2, 2, cover_all=True)


def _hidden(x: Any, link: chainer.Link) -> Any:
    return F.dropout(F.relu(kernels.linear(x, link)))


def _to_grid(x: Any) -> Any:
    """Adaptive average pooling, with the cells of torchvision's VGG."""
    n, channels, height, width = x.shape
    if (height, width) == (_GRID, _GRID):
        return x
    shares = np.kron(_cell_shares(height), _cell_shares(width)).astype(x.dtype)
    cells = F.linear(F.reshape(x, (n * channels, -1)), chainer.as_variable(x).device.send(shares))
    return F.reshape(cells, (n, channels, _GRID, _GRID))


def _cell_shares(side: int) -> np.ndarray:
    cell, pixel = np.ogrid[:_GRID, :side]
    inside = (cell * side // _GRID <= pixel) & (pixel * _GRID < (cell + 1) * side)
    return inside / inside.sum(axis=1, keepdims=True)


class VGG16(_VGG):
    """VGG-16, for BGR images as Caffe prepared them: 4096 features."""

    depths = (2, 2, 3, 3, 3)


class VGG19(_VGG):
    """VGG-19, for BGR images as Caffe prepared them: 4096 features."""

    depths = (2, 2, 4, 4, 4)


register_by_class_name(VGG16, VGG19)
