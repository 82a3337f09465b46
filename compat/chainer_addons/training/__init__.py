"""Updaters."""

from chainer_addons.training.updater import MiniBatchUpdater
from cvfinetune.errors import left_out

__all__ = ["MiniBatchUpdater"]
__getattr__ = left_out(
    __name__,
    "OptimizerType optimizer optimizer_hooks lr_shift",
    "Use -opt and --schedule, or chainer.optimizers with cvfinetune.training.extensions.Scheduler.",
)
