"""How long a trainer runs, in updates."""

import math
from typing import Any

import chainer

from cvfinetune.errors import UserError


def steps_per_epoch(trainer: chainer.training.Trainer) -> float:
    """A fraction for Chainer's own iterators, whose batches straddle epochs."""
    iterator: Any = trainer.updater.get_iterator("main")
    batches_per_update = getattr(trainer.updater, "batches_per_update", 1)
    if hasattr(iterator, "batches_per_epoch"):
        return math.ceil(iterator.batches_per_epoch / batches_per_update)
    if not (hasattr(iterator, "dataset") and hasattr(iterator, "batch_size")):
        raise UserError(
            f"The length of an epoch is unknown: give {type(iterator).__name__} the attribute "
            "`batches_per_epoch`."
        )
    return len(iterator.dataset) / iterator.batch_size / batches_per_update


def steps_in(epochs: float, per_epoch: float) -> int:
    return math.ceil(round(epochs * per_epoch, 6))


def total_steps(trainer: chainer.training.Trainer) -> int:
    if not hasattr(trainer.stop_trigger, "get_training_length"):
        raise UserError("The trainer's stop trigger has no length. Give the schedule its total.")
    length, unit = trainer.stop_trigger.get_training_length()
    return steps_in(length, steps_per_epoch(trainer) if unit == "epoch" else 1)
