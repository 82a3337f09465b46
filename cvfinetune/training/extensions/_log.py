"""The log file."""

import json
from typing import Any

import chainer
from chainer.training import Trainer

from cvfinetune._ranks import world
from cvfinetune._storage import RunFolder, refresh
from cvfinetune.optimizers import Means


class Log(chainer.training.extensions.LogReport):
    """Chainer's log, averaged over images and written so that a kill leaves it whole."""

    default_name = "LogReport"  # what Chainer's PrintReport looks for
    priority = chainer.training.PRIORITY_READER + 1

    def __init__(self, trigger: Any) -> None:
        super().__init__(trigger=trigger)
        self._log: list[dict[str, float]] = []
        self._means = Means()

    def initialize(self, trainer: Trainer) -> None:
        if trainer.updater.iteration:  # the file may be ahead of the checkpoint, or elsewhere
            self._write(trainer)

    def __call__(self, trainer: Trainer) -> None:
        updater = trainer.updater
        update = updater.get_optimizer("main").update
        self._means.add(trainer.observation, getattr(update, "images", 1))
        if self._trigger(trainer):
            position = {"epoch": updater.epoch, "iteration": updater.iteration}
            self._log.append(
                self._means.result() | position | {"elapsed_time": trainer.elapsed_time}
            )
            self._means = Means()
            self._write(trainer)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        if hasattr(self._trigger, "serialize"):
            self._trigger.serialize(serializer["trigger"])
        self._log = json.loads(serializer("log", json.dumps(self._log)))
        self._means.serialize(serializer)

    def _write(self, trainer: Trainer) -> None:
        if world().is_first:
            refresh(RunFolder(trainer.out).log, json.dumps(self._log, indent=4).encode())
