"""Extensions that set hyperparameters from schedules."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import chainer
from chainer.training import Trainer

from cvfinetune import schedules
from cvfinetune.errors import UserError, nearest
from cvfinetune.optimizer_hooks import GroupSchedules, named_hooks, rate_name
from cvfinetune.training._clock import total_steps

_logger = logging.getLogger(__name__)
_Schedule = Callable[[int], float]
_Spec = _Schedule | Mapping[str, Any] | str


class Scheduler(chainer.training.Extension):
    """Sets each hyperparameter to `schedule(t)` before the update that follows t finished ones.

    A schedule is any function of the step, or what `schedules.create` takes. Its peak is then the
    optimizer's value, and its length the trainer's, unless it states them.

    Args:
        schedules: A schedule for each hyperparameter's name. For Adam, `lr` means `alpha` and
            `momentum` means `beta1`.
        optimizer: By default the updater's "main" optimizer.
        groups: For each keyword, a schedule for the rate of the parameters that match it.

    Examples:
        >>> valley = schedules.OneCycle(1000, 0.85, start_val=0.95, end_val=0.95)
        >>> scheduler = Scheduler({"lr": "one_cycle", "momentum": valley})
    """

    def __init__(
        self,
        schedules: Mapping[str, _Spec],
        optimizer: chainer.Optimizer | None = None,
        *,
        groups: Mapping[str, _Spec] | None = None,
    ) -> None:
        self._specs, self._group_specs = dict(schedules), dict(groups or {})
        for name, spec in (*self._specs.items(), *self._group_specs.items()):
            if not (callable(spec) or isinstance(spec, Mapping | str)):
                raise UserError(f"The schedule of {name!r} is no function of the step: {spec!r}.")
        self._optimizer = optimizer
        self._schedules: dict[str, _Schedule] = {}
        self._written: dict[str, float] = {}
        self._contested: set[str] = set()
        self._total_steps = 0  # once known it is kept, also by a run that is resumed and lengthened

    @property
    def history(self) -> dict[str, list[float]]:
        """The values that the finished updates used. It is worked out anew, and not stored."""
        steps = range(self._optimizer.t if self._optimizer else 0)
        return {name: [schedule(t) for t in steps] for name, schedule in self._schedules.items()}

    def initialize(self, trainer: Trainer) -> None:
        optimizer = self._optimizer = self._optimizer_in(trainer)
        self._refuse_rivals(trainer)
        if not self._schedules:
            self._schedules = {n: self._built(s, n, trainer) for n, s in self._specs.items()}
        if self._group_specs:
            groups = {k: self._built(s, "lr", trainer) for k, s in self._group_specs.items()}
            hook_name = f"GroupSchedules of {self.name}"
            if hook_name not in named_hooks(optimizer):
                optimizer.add_hook(GroupSchedules(groups), hook_name)
        self._written.clear()
        self(trainer)

    def __call__(self, trainer: Trainer) -> None:
        optimizer = self._optimizer_in(trainer)
        for name, schedule in self._schedules.items():
            key = attribute(optimizer, name)
            self._notice_rival(name, getattr(optimizer.hyperparam, key))
            self._written[name] = float(schedule(optimizer.t))
            setattr(optimizer.hyperparam, key, self._written[name])

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self._total_steps = int(serializer("total_steps", self._total_steps))

    def _optimizer_in(self, trainer: Trainer) -> chainer.Optimizer:
        return self._optimizer or trainer.updater.get_optimizer("main")

    def _built(self, spec: _Spec, name: str, trainer: Trainer) -> _Schedule:
        if callable(spec):
            return spec
        optimizer = self._optimizer_in(trainer)
        if not self._total_steps and hasattr(trainer.stop_trigger, "get_training_length"):
            self._total_steps = total_steps(trainer)
        peak = getattr(optimizer.hyperparam, attribute(optimizer, name))
        return schedules.create(spec, peak=peak, total_steps=self._total_steps or None)

    def _notice_rival(self, name: str, found: float) -> None:
        """Code that does not say what it sets shows only by the value that it leaves."""
        if self._written.get(name, found) != found and name not in self._contested:
            self._contested.add(name)
            _logger.warning(
                "%s and other code both set %s, and each undoes the other: it was %g, where the "
                "schedule had set %g. Keep one of them, or give your function to a Scheduler.",
                *(self.name, name, found, self._written[name]),
            )

    def _refuse_rivals(self, trainer: Trainer) -> None:
        optimizer = self._optimizer_in(trainer)
        for name in self._specs:
            if len(rivals := writers(trainer, optimizer, name)) > 1:
                raise UserError(f"{' and '.join(rivals)} would both set {name}. Keep one of them.")


class TriStageShift(Scheduler):
    """`schedules.TriStage` for one hyperparameter, in the manner of Chainer's own shifts.

    Args:
        attr: The hyperparameter's name.
        lr: The value that is held. By default the optimizer's.
        total_steps: By default the length of the trainer's stop trigger.
        phase_ratio: The shares of rise, hold and fall. By default 0.1, 0.4 and 0.5.
        init_lr_scale: The first value, as a share of `lr`. By default 0.01.
        final_lr_scale: The last value, likewise.
        optimizer: By default the updater's "main" optimizer.
        **stage_lengths: `warmup_steps`, `hold_steps` and `decay_steps`, in place of the shares.

    Examples:
        >>> shift = TriStageShift("lr", phase_ratio=(0.2, 0.3, 0.5))
    """

    def __init__(
        self,
        attr: str = "lr",
        lr: float | None = None,
        total_steps: int | None = None,
        phase_ratio: Any = None,
        init_lr_scale: float | None = None,
        final_lr_scale: float | None = None,
        *,
        optimizer: chainer.Optimizer | None = None,
        **stage_lengths: int,
    ) -> None:
        spec = _given(
            name="tri_stage",
            lr=lr,
            total_steps=total_steps,
            phase_ratio=phase_ratio,
            init_lr_scale=init_lr_scale,
            final_lr_scale=final_lr_scale,
            **stage_lengths,
        )
        super().__init__({attr: spec}, optimizer)


class AnnealingShift(Scheduler):
    """`schedules.Annealing` for one hyperparameter, in the manner of Chainer's own shifts.

    Args:
        attr: The hyperparameter's name.
        start_lr: The peak. By default the optimizer's value.
        warmup_iter: The step at which the peak is reached.
        total_iters: By default the length of the trainer's stop trigger.
        decay_style: "cosine", "linear", "exponential" or "constant".
        last_iter: Is added to the step.
        min_lr: The least value after the rise.
        optimizer: By default the updater's "main" optimizer.

    Examples:
        >>> shift = AnnealingShift("lr", warmup_iter=100, decay_style="linear")
    """

    def __init__(
        self,
        attr: str = "lr",
        start_lr: float | None = None,
        warmup_iter: int = 0,
        total_iters: int | None = None,
        decay_style: str = "cosine",
        last_iter: int = 0,
        min_lr: float = 0.0,
        *,
        optimizer: chainer.Optimizer | None = None,
    ) -> None:
        spec = _annealing(
            start_lr=start_lr,
            warmup_iter=warmup_iter,
            total_iters=total_iters,
            decay_style=decay_style,
            last_iter=last_iter,
            min_lr=min_lr,
        )
        super().__init__({attr: spec}, optimizer)


class GroupedAnnealingShift(Scheduler):
    """An annealing schedule for each keyword. The first that matches a parameter wins.

    Args:
        finetune_group_lr_info: For each group, a mapping of `key_word` to its keyword, and of
            `annealing_lr_params` to arguments of `AnnealingShift`.
        default: Such arguments, or any schedule, for all other parameters. Without it they keep
            the optimizer's rate.
        optimizer: By default the updater's "main" optimizer.

    Examples:
        >>> res5 = {"key_word": "res5", "annealing_lr_params": {"start_lr": 1e-3}}
        >>> shift = GroupedAnnealingShift([res5], default={"start_lr": 1e-2})
    """

    def __init__(
        self,
        finetune_group_lr_info: Iterable[Mapping[str, Any]],
        default: _Schedule | Mapping[str, Any] | None = None,
        *,
        optimizer: chainer.Optimizer | None = None,
    ) -> None:
        groups = {}
        for info in finetune_group_lr_info:
            if not isinstance(info, Mapping) or set(info) != {"key_word", "annealing_lr_params"}:
                raise UserError(f"A group needs key_word and annealing_lr_params, not {info!r}.")
            if info["key_word"] in groups:
                raise UserError(f"Two groups have the key_word {info['key_word']!r}.")
            groups[info["key_word"]] = _annealing(**info["annealing_lr_params"])
        if isinstance(default, Mapping):
            default = _annealing(**default)
        super().__init__({} if default is None else {"lr": default}, optimizer, groups=groups)


def attribute(optimizer: chainer.Optimizer, name: str) -> str:
    """The hyperparameter that a name means for this optimizer."""
    known = optimizer.hyperparam.get_dict()
    if name == "lr":
        return rate_name(optimizer)
    if name == "momentum" and "beta1" in known:
        return "beta1"
    if name not in known:
        hint = nearest(name, known)
        raise UserError(f"{type(optimizer).__name__} has no hyperparameter {name!r}. {hint}")
    return name


def rate_schedule(trainer: Trainer) -> _Schedule | None:
    """The schedule that an initialised `Scheduler` gives the main optimizer's rate."""
    optimizer = trainer.updater.get_optimizer("main")
    for entry in trainer._extensions.values():
        scheduler = entry.extension
        if isinstance(scheduler, Scheduler) and scheduler._optimizer is optimizer:
            for name, schedule in scheduler._schedules.items():
                if attribute(optimizer, name) == rate_name(optimizer):
                    return schedule
    return None


def writers(trainer: Trainer, optimizer: chainer.Optimizer, name: str) -> list[str]:
    """The names of the extensions that set a hyperparameter, once for each time that they do."""
    found = []
    for label, entry in trainer._extensions.items():
        extension = entry.extension
        target = getattr(extension, "_optimizer", None) or trainer.updater.get_optimizer("main")
        if target is not optimizer:
            continue
        if isinstance(extension, Scheduler):
            written = [attribute(optimizer, key) for key in extension._specs]
        else:  # Chainer's shifts, and those made after them, keep the name here
            written = [getattr(extension, key, "") for key in ("_attr", "attr")]
            written = list(dict.fromkeys(written))
        found += [label] * written.count(attribute(optimizer, name))
    return found


def _given(**arguments: Any) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if value is not None}


def _annealing(**arguments: Any) -> dict[str, Any]:
    return {"name": "annealing", "warmup_iter": 0, "decay_style": "cosine", **_given(**arguments)}
