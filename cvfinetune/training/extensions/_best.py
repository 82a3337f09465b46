"""The best value of a metric so far."""

import math

import chainer
from chainer.training import Trainer

from cvfinetune.errors import UserError, nearest


class Best:
    """Lower is better for a key with `loss` or `error` in its name, and higher for any other."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._score = -math.inf
        self.iteration = -1

    def improved(self, trainer: Trainer) -> bool:
        """Take in the trainer's observation."""
        if self.key not in trainer.observation:
            hint = nearest(self.key, trainer.observation)
            raise UserError(f"The metric {self.key!r} (--monitor) is not reported. {hint}")
        sign = -1 if "loss" in self.key or "error" in self.key else 1
        score = sign * float(chainer.as_array(trainer.observation[self.key]))
        if not score > self._score:
            return False
        self._score, self.iteration = score, trainer.updater.iteration
        return True

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self._score = float(serializer("score", self._score))
        self.iteration = int(serializer("iteration", self.iteration))
