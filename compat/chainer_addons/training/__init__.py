"""Updaters."""

from chainer_addons.training.updater import MiniBatchUpdater

__all__ = ["MiniBatchUpdater"]
