"""The rates that updates really used, for the log and for a plot."""

import json
from pathlib import Path
from typing import Any

import chainer
from chainer.training import Trainer

from cvfinetune._ranks import world
from cvfinetune.optimizer_hooks import base_rate, is_trained, rate_groups
from cvfinetune.training.extensions._plots import Curves, draw

_MAX_POINTS = 1000


class RateReport(chainer.training.Extension):
    """Reports `lr`, and `lr/<group>` for each group, and plots them by step.

    A group that is wholly frozen has the rate 0.

    Args:
        trigger: When to report. The rates are those of the last update before it fires.
        filename: The plot, in the trainer's folder, or None for no plot.
    """

    priority = chainer.training.PRIORITY_WRITER + 1  # before any shift sets the next update's

    def __init__(self, trigger: Any = (1, "epoch"), filename: str | None = "lr.png") -> None:
        self._report_trigger = chainer.training.get_trigger(trigger)
        self._filename = filename
        self._path: Path | None = None
        self._points: list[tuple[int, dict[str, float]]] = []
        self._stride = 1

    def initialize(self, trainer: Trainer) -> None:
        if self._filename and world().is_first:
            self._path = Path(trainer.out, self._filename)

    def __call__(self, trainer: Trainer) -> None:
        optimizer = trainer.updater.get_optimizer("main")
        step, due = max(optimizer.t - 1, 0), self._report_trigger(trainer)
        if due:
            chainer.report(_rates(optimizer, step))
        if step % self._stride == 0:
            self._points.append((step, _rates(optimizer, step)))
        if len(self._points) > _MAX_POINTS:
            self._stride *= 2
            self._points = [point for point in self._points if point[0] % self._stride == 0]

    def draw(self) -> None:
        """Writes the plot now. The end of training does so too."""
        curves: Curves = {}
        for step, rates in self._points:
            for name, rate in rates.items():
                if name != "lr" or len(rates) == 1:
                    curves.setdefault(name.removeprefix("lr/"), []).append((step, rate))
        if self._path and curves:
            draw(self._path, curves, "step", "learning rate", log_if_wide=True)

    def finalize(self) -> None:
        self.draw()

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        if hasattr(self._report_trigger, "serialize"):
            self._report_trigger.serialize(serializer["trigger"])
        self._points = json.loads(serializer("points", json.dumps(self._points)))
        self._stride = int(serializer("stride", self._stride))


def _rates(optimizer: chainer.Optimizer, step: int) -> dict[str, float]:
    rates = {"lr": float(base_rate(optimizer))}
    groups = rate_groups(optimizer)
    if [(group.factor, group.schedule) for group in groups] != [(1, None)]:
        for group in groups:
            trained = any(map(is_trained, group.params.values()))
            rates[f"lr/{group.name}"] = group.rate(optimizer, step) if trained else 0.0
    return rates
