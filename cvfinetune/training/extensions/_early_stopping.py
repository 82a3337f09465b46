"""Early stopping whose patience survives a resume."""

import logging
from typing import Any

import chainer
from chainer.training import Trainer

from cvfinetune.training.extensions._best import Best

_logger = logging.getLogger(__name__)


class EarlyStopping(chainer.training.Extension):
    """Ends training after `patience` validations in a row that bring no new best of `monitor`.

    Args:
        patience: The validations to wait. The count survives a resume.
        monitor: A reported key.
        mode: "min" or "max": which value is the best. By default it is the least for a key with
            a word such as `loss`, `error` or `mae` in it, and otherwise the greatest.
    """

    trigger = (1, "epoch")

    def __init__(
        self, patience: int = 3, monitor: str = "val/main/accuracy", mode: str | None = None
    ) -> None:
        self._patience = patience
        self._best = Best(monitor, mode)
        self._waited = 0

    @property
    def stopped(self) -> bool:
        """Whether the patience has run out."""
        return self._waited >= self._patience

    def initialize(self, trainer: Trainer) -> None:
        trainer.stop_trigger = _OrEarly(trainer.stop_trigger, self)

    def __call__(self, trainer: Trainer) -> None:
        self._waited = 0 if self._best.improved(trainer) else self._waited + 1
        if self.stopped:
            _logger.info("Stopping early: no better %s in %d tries.", self._best.key, self._waited)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self._best.serialize(serializer["best"])
        self._waited = int(serializer("waited", self._waited))


class _OrEarly:
    """The trainer's stop trigger, with its length and state, that also fires early."""

    def __init__(self, trigger: Any, early: EarlyStopping) -> None:
        self._trigger, self._early = trigger, early

    def __call__(self, trainer: Trainer) -> bool:
        return self._trigger(trainer) or self._early.stopped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trigger, name)
