"""Schedules for a whole run. Lengths are in steps, and each holds its last value after its end."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cvfinetune.schedules._base import Schedule, half_cosine, share_of

DECAY_STYLES = ("linear", "cosine", "exponential", "constant")
CYCLE_SHAPES = ("sine", "cosine")
_DEFAULT_PHASES = (0.1, 0.4, 0.5)


@dataclass(frozen=True)
class TriStage(Schedule):
    """A linear rise from lr * init_lr_scale, a hold, an exponential fall to lr * final_lr_scale.

    The stages' lengths are the `phase_ratio` shares of `total_steps`: the first two rounded down,
    the third the rest. Or give `warmup_steps`, `hold_steps` and `decay_steps` instead.
    """

    lr: float
    total_steps: int | None = None
    phase_ratio: Any = _DEFAULT_PHASES
    init_lr_scale: float = 0.01
    final_lr_scale: float = 0.01
    warmup_steps: int | None = None
    hold_steps: int | None = None
    decay_steps: int | None = None

    def __post_init__(self) -> None:
        self._check_numbers("lr", "init_lr_scale")
        self._check_positive("final_lr_scale")
        stages = ("warmup_steps", "hold_steps", "decay_steps")
        given = [name for name in stages if getattr(self, name) is not None]
        self._check_whole(*given)
        self._store("phase_ratio", self._ratios())
        if self.total_steps is not None or not given:
            self._check_whole("total_steps", least=1)
        if given and self.phase_ratio != _DEFAULT_PHASES:
            raise self._refuse(f"give phase_ratio or {given[0]}, not both.")
        total = sum(self._lengths)
        if total == 0 or self.total_steps not in (None, total):
            wanted = self.total_steps or "at least 1"
            raise self._refuse(f"the stages add up to {total} steps, and not to {wanted}.")

    def _ratios(self) -> tuple[float, ...]:
        ratios = self.phase_ratio
        if isinstance(ratios, str):
            ratios = ratios.strip("()[] ").replace(",", " ").split()
        try:
            ratios = tuple(float(ratio) for ratio in ratios)
        except (TypeError, ValueError):
            ratios = ()
        if len(ratios) != 3 or min(ratios) < 0 or not math.isclose(sum(ratios), 1):
            raise self._refuse(
                f"phase_ratio must be three shares that add up to 1, not {self.phase_ratio!r}."
            )
        return ratios

    @cached_property
    def _lengths(self) -> tuple[int, int, int]:
        given = (self.warmup_steps, self.hold_steps, self.decay_steps)
        if self.total_steps is None or given != (None, None, None):
            return self.warmup_steps or 0, self.hold_steps or 0, self.decay_steps or 0
        warmup, hold = (math.floor(share_of(self.total_steps, r)) for r in self.phase_ratio[:2])
        return warmup, hold, self.total_steps - warmup - hold

    def _at(self, t: int) -> float:
        warmup, hold, decay = self._lengths
        if t < warmup:
            return self.lr * (self.init_lr_scale + (1 - self.init_lr_scale) * t / warmup)
        if t < warmup + hold:
            return self.lr
        return self.lr * self.final_lr_scale ** _progress(t - warmup - hold, decay)


@dataclass(frozen=True)
class Annealing(Schedule):
    """A linear rise to `start_lr` at `warmup_iter`, then a fall until `total_iters`.

    With p the share of the fall that is done, the rate is at least `min_lr` and otherwise
    start_lr times 1 - p ("linear"), 2^-p ("exponential": it only halves) or 1 ("constant").
    "cosine" is half a cosine from start_lr to min_lr. `last_iter` is added to the step.
    """

    start_lr: float
    warmup_iter: int
    total_iters: int
    decay_style: str
    last_iter: int = 0
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        self._check_numbers("start_lr")
        self._check_numbers("min_lr", most=self.start_lr)
        self._check_whole("warmup_iter", "last_iter")
        self._check_whole("total_iters", least=1)
        self._check_choice("decay_style", DECAY_STYLES)
        if self.warmup_iter > self.total_iters:
            raise self._refuse(
                f"warmup_iter ({self.warmup_iter}) exceeds total_iters ({self.total_iters})."
            )

    def _at(self, t: int) -> float:
        t += self.last_iter
        if self.warmup_iter and t <= self.warmup_iter:
            return self.start_lr * max(t, 1) / self.warmup_iter
        p = _progress(t - self.warmup_iter, self.total_iters - self.warmup_iter)
        if self.decay_style == "cosine":
            return self.min_lr + (self.start_lr - self.min_lr) * half_cosine(p)
        factor = {"linear": 1 - p, "exponential": 2**-p, "constant": 1}[self.decay_style]
        return max(self.start_lr * factor, self.min_lr)


@dataclass(frozen=True)
class OneCycle(Schedule):
    """From max_val / div up to max_val, then down to max_val / divfinal at `nsteps`.

    The rise takes ceil(nsteps * pct_start) steps. Each side is a quarter of a sine wave ("sine") or
    half a cosine ("cosine"). `start_val` and `end_val` set the ends directly; they may lie above
    max_val, which gives the valley that momentum follows.
    """

    nsteps: int
    max_val: float
    pct_start: float = 0.25
    div: float = 25
    divfinal: float = 1e5
    start_val: float | None = None
    end_val: float | None = None
    shape: str = "sine"

    def __post_init__(self) -> None:
        self._check_whole("nsteps", least=1)
        ends = [name for name in ("start_val", "end_val") if getattr(self, name) is not None]
        self._check_numbers("max_val", *ends)
        self._check_numbers("pct_start", most=1)
        self._check_positive("div", "divfinal")
        self._check_choice("shape", CYCLE_SHAPES)

    @cached_property
    def _rise(self) -> int:
        return math.ceil(share_of(self.nsteps, self.pct_start))

    def _at(self, t: int) -> float:
        if t < self._rise:
            edge = self.max_val / self.div if self.start_val is None else self.start_val
            height = t / self._rise
        else:
            edge = self.max_val / self.divfinal if self.end_val is None else self.end_val
            height = 1 - _progress(t - self._rise, self.nsteps - self._rise)
        curve = math.sin(math.pi * height / 2) if self.shape == "sine" else 1 - half_cosine(height)
        return edge + (self.max_val - edge) * curve


@dataclass(frozen=True)
class CosineRestarts(Schedule):
    """`cycles` half cosines from lr to min_lr. The first has `period` steps; then they double.

    The value changes every `interval` steps, and is min_lr in a cycle's last interval.
    """

    lr: float
    period: int
    cycles: int = 1
    min_lr: float = 0.0
    interval: int = 1

    def __post_init__(self) -> None:
        self._check_numbers("lr")
        self._check_numbers("min_lr", most=self.lr)
        self._check_whole("period", "cycles", "interval", least=1)
        if self.period % self.interval:
            raise self._refuse(f"period must be a multiple of interval ({self.interval}).")

    def _at(self, t: int) -> float:
        tick, first = t // self.interval, self.period // self.interval
        tick = min(tick, first * (2**self.cycles - 1) - 1)
        length = first * 2 ** ((tick // first + 1).bit_length() - 1)
        done = tick - (length - first)
        return self.min_lr + (self.lr - self.min_lr) * half_cosine(done / max(length - 1, 1))


def _progress(done: int, length: int) -> float:
    return min(done / length, 1) if length else 1
