"""Inception-v3, with the layers of TensorFlow's release: its normalisation has no gamma."""

import functools
from typing import Any, ClassVar, NamedTuple

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from cvfinetune import kernels
from cvfinetune.models._base import HEAD_INITIALIZER, Arrays, Model, Stage
from cvfinetune.models._families import register_by_class_name
from cvfinetune.models._slim import from_slim
from cvfinetune.preprocessing import Preprocessing


class _Conv(NamedTuple):
    """A convolution with its normalisation and ReLU."""

    name: str
    outputs: int
    ksize: tuple[int, int] = (1, 1)
    stride: int = 1
    padded: bool = True
    forks: bool = False  # one of two that share an input, and whose results are joined


_Branch = list[_Conv]
_3X3, _5X5, _1X3, _3X1, _1X7, _7X1 = (3, 3), (5, 5), (1, 3), (3, 1), (1, 7), (7, 1)
_STEM = [
    _Conv("conv1", 32, _3X3, 2, padded=False),
    _Conv("conv2", 32, _3X3, padded=False),
    _Conv("conv3", 64, _3X3),
    _Conv("conv5", 80),
    _Conv("conv6", 192, _3X3, padded=False),
]


def _chain(name: str, *layers: tuple[Any, ...]) -> _Branch:
    return [_Conv(f"{name}_{n}", *layer) for n, layer in enumerate(layers, 1)]


def _fine(pooled: int) -> list[_Branch]:
    return [
        [_Conv("conv1x1", 64)],
        _chain("conv5x5", (48,), (64, _5X5)),
        _chain("conv3x3", (64,), (96, _3X3), (96, _3X3)),
        [_Conv("pool_conv", pooled)],
    ]


def _middle(width: int) -> list[_Branch]:
    return [
        [_Conv("conv1x1", 192)],
        _chain("conv7x7", (width,), (width, _1X7), (192, _7X1)),
        _chain("conv7x7x2", (width,), (width, _7X1), (width, _1X7), (width, _7X1), (192, _1X7)),
        [_Conv("pool_conv", 192)],
    ]


_HALVING = (_3X3, 2, False)
_FORK = [(384, ksize, 1, True, True) for ksize in (_1X3, _3X1)]
_FIRST_REDUCTION = [
    [_Conv("conv3x3", 384, *_HALVING)],
    _chain("conv3x3", (64,), (96, _3X3), (96, *_HALVING)),
]
_SECOND_REDUCTION = [
    _chain("conv3x3", (192,), (320, *_HALVING)),
    _chain("conv7x7", (192,), (192, _1X7), (192, _7X1), (192, *_HALVING)),
]
_COARSE = [
    [_Conv("conv1x1", 320)],
    _chain("conv3x3", (384,), *_FORK),
    _chain("conv3x3x2", (448,), (384, _3X3), *_FORK),
    [_Conv("pool_conv", 192)],
]
_BLOCKS = {
    f"mixed{n:02d}": branches
    for n, branches in enumerate(
        [
            *map(_fine, (32, 64, 64)),
            _FIRST_REDUCTION,
            *map(_middle, (128, 160, 160, 192)),
            _SECOND_REDUCTION,
            *[_COARSE] * 2,
        ]
    )
}
_UNIT_PATHS = [
    f"{block}/{conv.name}"
    for block, branches in {"head": [_STEM], **_BLOCKS}.items()
    for branch in branches
    for conv in branch
]


class _Unit(chainer.Chain):
    def __init__(self, inputs: int, conv: _Conv) -> None:
        super().__init__()
        pad = tuple(side // 2 * conv.padded for side in conv.ksize)
        with self.init_scope():
            self.conv = L.Convolution2D(inputs, conv.outputs, conv.ksize, conv.stride, pad, True)
            self.bn = L.BatchNormalization(conv.outputs, use_gamma=False, eps=2e-5)
        # The fast kernels want a gamma. This one is no parameter, and so in no file.
        self.bn.gamma = chainer.Variable(np.ones_like(self.bn.beta.array), requires_grad=False)

    def device_resident_accept(self, visitor: Any) -> None:
        super().device_resident_accept(visitor)
        visitor.visit_variable(self.bn.gamma)

    def forward(self, x: Any) -> Any:
        return kernels.conv_unit(x, self.conv, self.bn)


class _Stem(chainer.Chain):
    def __init__(self) -> None:
        super().__init__()
        self.outputs = 3
        for conv in _STEM:
            self.add_link(conv.name, _Unit(self.outputs, conv))
            self.outputs = conv.outputs

    def forward(self, x: Any) -> Any:
        x = kernels.max_pool(self.conv3(self.conv2(self.conv1(x))), 3, 2, cover_all=True)
        return kernels.max_pool(self.conv6(self.conv5(x)), 3, 2, cover_all=True)


class _Mixed(chainer.Chain):
    """Branches side by side. A block that reduces has a max pool as one more."""

    def __init__(self, inputs: int, branches: list[_Branch], downsample: bool) -> None:
        super().__init__()
        self.branches, self.downsample = branches, downsample
        self.reduces = branches[0][-1].stride > 1
        self.outputs = inputs * self.reduces
        for branch in branches:
            width = inputs
            for conv in branch:
                layer = conv if downsample else conv._replace(stride=1, padded=True)
                self.add_link(conv.name, _Unit(width, layer))
                width = width if conv.forks else conv.outputs
            self.outputs += sum(conv.outputs for conv in branch if conv.forks) or width

    def forward(self, x: Any) -> Any:
        results = [y for branch in self.branches for y in self._run(branch, x)]
        if self.reduces:
            # 0.12's pool covered the border, and so failed to match the branches at even sizes.
            results.append(kernels.max_pool(x, 3, *((2, 0) if self.downsample else (1, 1))))
        return F.concat(results)

    def _run(self, branch: _Branch, x: Any) -> list[Any]:
        if branch[0].name == "pool_conv":
            return [kernels.pooled_conv_unit(x, self.pool_conv.conv, self.pool_conv.bn)]
        for conv in branch:
            x = x if conv.forks else self[conv.name](x)
        return [self[conv.name](x) for conv in branch if conv.forks] or [x]


class InceptionV3(Model):
    """Takes RGB in 0..1, as in 0.12. Its stem is the link `head`, and its head the link `fc`."""

    input_sizes = (299, 427)
    min_size = 69
    downsample: ClassVar[bool] = True

    def __init__(self, n_classes: int = 1000, pooling: str = "g_avg") -> None:
        super().__init__()
        self.variant = "slim"
        self.preprocessing = Preprocessing(
            299, "squash", 1.0, "bilinear", mean=(0, 0, 0), std=(1, 1, 1)
        )
        with self.init_scope():
            self.head = _Stem()
            inputs = self.head.outputs
            for name, branches in _BLOCKS.items():
                setattr(self, name, _Mixed(inputs, branches, self.downsample))
                inputs = self[name].outputs
            self.fc = L.Linear(inputs, n_classes, initialW=HEAD_INITIALIZER)
        self.set_pooling(pooling)

    def stages(self) -> list[Stage]:
        return [
            *(Stage(name, self[name], (name,)) for name in ("head", *_BLOCKS)),
            Stage("pool", self.global_pool, output="vector"),
            Stage("fc", functools.partial(kernels.linear, link=self.fc), ("fc",), "vector"),
        ]

    def adapt_to(self, arrays: Arrays) -> Arrays:
        return from_slim(arrays, _UNIT_PATHS)

    @classmethod
    def identify(cls, arrays: Arrays) -> str | None:
        return "Inception-v3" if any(key.startswith("mixed10/") for key in arrays) else None


class InceptionV3HD(InceptionV3):
    """With maps of four times the side, since mixed03 and mixed08 do not downsample."""

    min_size = 29
    downsample = False


register_by_class_name(InceptionV3, InceptionV3HD)
