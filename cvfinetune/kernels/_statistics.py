"""Batch normalisation that uses and keeps its running statistics, also in train mode."""

import functools
from typing import Any

import chainer


class _Frozen:
    """Goes in front of a link's class, so that the state also holds for direct calls."""

    thawed_class: type

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with chainer.using_config("train", False):
            return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with chainer.using_config("train", False):
            return super().forward(*args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle cannot find a class that was made at run time by its name.
        return _new_frozen, (self.thawed_class,), self.__dict__


@functools.cache
def _frozen_class(cls: type) -> type:
    return type(cls.__name__, (_Frozen, cls), {"thawed_class": cls})


def _new_frozen(cls: type) -> Any:
    return object.__new__(_frozen_class(cls))


def thawed_class(link: chainer.Link) -> type:
    """The link's own class, whether or not its statistics are frozen."""
    return link.thawed_class if isinstance(link, _Frozen) else type(link)


def freeze_statistics(norm: chainer.Link, frozen: bool = True) -> None:
    """Makes a batch normalisation link work as in test mode, or ends that.

    Its gamma, beta and input still get gradients. Copies of the link inherit the state.
    """
    cls = thawed_class(norm)
    norm.__class__ = _frozen_class(cls) if frozen else cls


def statistics_frozen(norm: chainer.Link) -> bool:
    """Whether `freeze_statistics` holds for this link."""
    return isinstance(norm, _Frozen)
