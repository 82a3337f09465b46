"""Links and initial values that several families share."""

from collections.abc import Iterable
from typing import Any

import chainer
import numpy as np


class Uniform(chainer.Initializer):
    """A deviation of 0.02, seeded by np.random. Chainer's Normal would take seconds for ViT-B."""

    def __call__(self, array: Any) -> None:
        values = np.random.default_rng(np.random.randint(2**31)).random(array.shape, np.float32)
        values -= 0.5
        values *= 0.02 * 12**0.5
        chainer.backend.copyto(array, values.astype(array.dtype, copy=False))


class Learned(chainer.Link):
    """One parameter. Named as a bias or as a norm's scale, it is spared weight decay."""

    def __init__(self, name: str, initial: Any, *shape: int) -> None:
        super().__init__()
        self.add_param(name, shape, initializer=initial)


def block_name(index: int) -> str:
    """Two digits, since a keyword is a part of a path, and block1 would also mean block10."""
    return f"block{index + 1:02}"


class Row(chainer.Chain):
    """Blocks that run one after the other: block01 and up."""

    def __init__(self, blocks: Iterable[chainer.Link]) -> None:
        super().__init__()
        self.names = []
        for index, block in enumerate(blocks):
            self.names.append(block_name(index))
            self.add_link(block_name(index), block)

    def blocks(self) -> list[Any]:
        return [self[name] for name in self.names]

    def forward(self, x: Any) -> Any:
        for block in self.blocks():
            x = block(x)
        return x


def multiple_of_8(width: float, least_share: float = 0.9) -> int:
    """How timm rounds a scaled width: to the nearest, unless that leaves too little of it."""
    rounded = max(int(width + 4) // 8 * 8, 8)
    return rounded + 8 * (rounded < least_share * width)
