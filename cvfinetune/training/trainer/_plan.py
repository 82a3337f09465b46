"""From the options to a run's schedules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cvfinetune import schedules
from cvfinetune.errors import UserError
from cvfinetune.options import SCHEDULE_FLAGS, Options, schedule_kind
from cvfinetune.training._clock import steps_in

_Schedule = Callable[[int], float]


@dataclass(frozen=True)
class Plan:
    """The length that schedules are laid out for. A resumed run keeps its saved one."""

    epochs: int
    total_epochs: int
    steps_per_epoch: float
    offset: int = 0  # added to the step, after the number of steps per epoch has changed

    def resized(self, steps_per_epoch: float, epochs_done: float, steps_done: int) -> "Plan":
        """The plan that goes on from the same point of the run, with other batches."""
        if steps_per_epoch == self.steps_per_epoch:
            return self
        offset = round(epochs_done * steps_per_epoch) - steps_done
        return Plan(self.epochs, self.total_epochs, steps_per_epoch, offset)

    def rate_schedule(self, options: Options) -> _Schedule:
        kind = schedule_kind(options)
        flags = SCHEDULE_FLAGS.get(kind, {})
        arguments = {argument: getattr(options, flag) for flag, argument in flags.items()}
        epoch = self._steps(1)
        floor = min(options.lr_target, options.learning_rate)
        spec: Any = {"name": kind, **arguments} if kind else options.schedule
        if kind == "step":
            spec |= {"step_sizes": options.lr_shift * epoch, "floor": floor}
        elif kind == "annealing" and options.warmup_iter is None:
            spec["warmup_iter"] = self._steps(self.total_epochs) // 10
        elif kind == "cosine":
            spec |= {"name": "cosine_restarts", "min_lr": floor}
            spec |= {"period": self.epochs * epoch, "interval": epoch}
            if options.warm_up:
                spec = {"name": "shifted", "schedule": spec, "k": -options.warm_up * epoch}
        return self._create(spec, options, "--schedule")

    def group_schedules(self, options: Options) -> dict[str, _Schedule]:
        specs = (options.group_schedules or {}).items()
        return {key: self._create(spec, options, f"group_schedules: {key}") for key, spec in specs}

    def _steps(self, epochs: int) -> int:
        return steps_in(epochs, self.steps_per_epoch)

    def _create(self, spec: Any, options: Options, label: str) -> _Schedule:
        total = self._steps(self.total_epochs)
        try:
            schedule = schedules.create(spec, peak=options.learning_rate, total_steps=total)
        except UserError as error:
            raise UserError(f"{label}: {error}") from None
        return schedules.Shifted(schedule, self.offset) if self.offset else schedule
