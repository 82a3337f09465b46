"""The rates of a run: each group's peak, and those that updates really used."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import chainer
from chainer.training import Trainer

from cvfinetune._ranks import world
from cvfinetune.optimizer_hooks import (
    ParameterGroup,
    RateGroup,
    base_rate,
    groups_by,
    is_trained,
    rate_groups,
)
from cvfinetune.training._clock import steps_in, steps_per_epoch, total_steps
from cvfinetune.training.extensions._freeze import Freeze
from cvfinetune.training.extensions._plots import draw
from cvfinetune.training.extensions._scheduler import rate_schedule

_MAX_POINTS = 1000
_SEARCHED_STEPS = 10_000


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
        curves: dict[str, list[tuple[float, float]]] = {}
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


def peak_groups(trainer: Trainer) -> list[ParameterGroup]:
    """The groups, each with the highest rate that it gets while it trains.

    What another extension than a `Scheduler` will do to the optimizer's rate is not known.
    """
    optimizer, total = trainer.updater.get_optimizer("main"), total_steps(trainer)
    freezes = [e.extension for e in trainer._extensions.values() if isinstance(e.extension, Freeze)]
    usual = rate_schedule(trainer) or (lambda t: base_rate(optimizer))
    per_epoch, peaks = steps_per_epoch(trainer), dict[str, float]()

    def named_rate(group: RateGroup, path: str) -> tuple[str, float] | None:
        epoch = max((freeze.first_epoch(path) for freeze in freezes), default=0)
        is_off = not group.params[path].update_rule.enabled and epoch <= trainer.updater.epoch
        if is_off or epoch == math.inf or (start := steps_in(int(epoch), per_epoch)) >= total > 0:
            return None
        name = f"{group.name} (after epoch {epoch:g})" if epoch else group.name
        if name not in peaks:
            peaks[name] = _highest(group.schedule or usual, range(start, max(total, 1)))
        return name, peaks[name] * group.factor

    return groups_by(optimizer, named_rate)


def _highest(schedule: Callable[[int], float], steps: range) -> float:
    """A long run is searched coarsely, and then around the best step of that."""
    stride = math.ceil(len(steps) / _SEARCHED_STEPS)
    best = max(range(0, len(steps), stride), key=lambda n: schedule(steps[n]))
    if stride > 1:
        around = _highest(schedule, steps[max(best - stride, 0) : best + stride])
        return max(around, float(schedule(steps[best])))
    return float(schedule(steps[best]))


def _rates(optimizer: chainer.Optimizer, step: int) -> dict[str, float]:
    rates = {"lr": float(base_rate(optimizer))}
    groups = rate_groups(optimizer)
    if [(group.factor, group.schedule) for group in groups] != [(1, None)]:
        for group in groups:
            trained = any(map(is_trained, group.params.values()))
            rates[f"lr/{group.name}"] = group.rate(optimizer, step) if trained else 0.0
    return rates
