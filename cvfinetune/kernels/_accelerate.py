"""Puts a Chain of stock links on the fast kernels."""

from typing import Any

import chainer
import chainer.links as L

from cvfinetune.kernels import _half, _links
from cvfinetune.kernels._statistics import freeze_statistics, statistics_frozen, thawed_class


class Convolution2D(L.Convolution2D):
    def forward(self, x: Any) -> chainer.Variable:
        y = _links.convolve(_half.narrow(x), self, None, None, relu=False)
        if y is None:
            y = _half.convolve(x, self) if _half.is_on() else super().forward(x)
        return _half.like(y, x)


class BatchNormalization(L.BatchNormalization):
    def forward(self, x: Any, **kwargs: Any) -> chainer.Variable:
        plain = kwargs in ({}, {"finetune": False})
        y = _links.normalize(x, self) if plain else None
        return _half.like(super().forward(_half.widen(x), **kwargs), x) if y is None else y


class Linear(L.Linear):
    def forward(self, x: Any, n_batch_axes: int = 1) -> chainer.Variable:
        y = _links.multiply(x, self) if n_batch_axes == 1 else None
        if y is None and _half.is_on():
            y = _half.multiply(x, self, n_batch_axes)
        return super().forward(x, n_batch_axes) if y is None else _half.like(y, x)


ACCELERATED = {
    L.Convolution2D: Convolution2D,
    L.BatchNormalization: BatchNormalization,
    L.Linear: Linear,
}


def accelerate(model: chainer.Link) -> chainer.Link:
    """Puts the model's stock links on the fast kernels, in place, and returns the model.

    That covers `L.Convolution2D`, `L.BatchNormalization` and `L.Linear`, but not their subclasses.
    Parameters, their paths, hooks and weight files stay as they are. In mixed precision each link
    returns the dtype that it is given, since the model's other parts may take no other.

    Examples:
        >>> model = accelerate(chainer.Sequential(chainer.links.Convolution2D(3, 8, 3)))
        >>> [path for path, _ in sorted(model.namedparams())]
        ['/0/W', '/0/b']
    """
    for link in model.links():
        if fast := ACCELERATED.get(thawed_class(link)):
            frozen = statistics_frozen(link)
            link.__class__ = fast
            freeze_statistics(link, frozen)
    return model
