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
    """Rises linearly to `lr`, holds it, and then falls exponentially.

    Give `total_steps` with `phase_ratio`, or else the lengths of the three stages.

    Args:
        lr: The value that is held.
        total_steps: The length of all three stages.
        phase_ratio: Their three shares. The first two lengths are rounded down, and the third is
            the rest.
        init_lr_scale: The first value, as a share of `lr`.
        final_lr_scale: The last value, as a share of `lr`.
        warmup_steps: The length of the rise.
        hold_steps: The length of the hold.
        decay_steps: The length of the fall.

    Examples:
        >>> schedule = TriStage(1.0, total_steps=100)
        >>> [round(schedule(t), 3) for t in (0, 10, 50, 75, 100)]
        [0.01, 1.0, 1.0, 0.1, 0.01]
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
    """Rises linearly to `start_lr`, and then falls until `total_iters`.

    Args:
        start_lr: The peak.
        warmup_iter: The step at which the peak is reached. With 0 there is no rise.
        total_iters: The step at which the fall ends.
        decay_style: With p the share of the fall that is done, the peak is multiplied by 1 - p
            ("linear"), 2^-p ("exponential": it only halves) or 1 ("constant"). "cosine" is half a
            cosine from the peak to `min_lr`.
        last_iter: Is added to the step.
        min_lr: The least value after the rise.

    Examples:
        >>> schedule = Annealing(1.0, warmup_iter=10, total_iters=110, decay_style="cosine")
        >>> [round(schedule(t), 3) for t in (5, 10, 60, 110)]
        [0.5, 1.0, 0.5, 0.0]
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
    """The one-cycle policy: one rise to `max_val`, and one longer fall to almost nothing.

    `start_val` and `end_val` may lie above `max_val`, which gives the valley that momentum follows.

    Args:
        nsteps: The step at which the fall ends.
        max_val: The peak.
        pct_start: The rise takes `ceil(nsteps * pct_start)` steps.
        div: The first value is `max_val / div`.
        divfinal: The last value is `max_val / divfinal`.
        start_val: The first value, in place of `div`.
        end_val: The last value, in place of `divfinal`.
        shape: Each side is a quarter of a sine wave ("sine") or half a cosine ("cosine").

    Examples:
        >>> schedule = OneCycle(100, 1.0)
        >>> [round(schedule(t), 5) for t in (0, 25, 100)]
        [0.04, 1.0, 1e-05]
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
    """Half cosines from `lr` to `min_lr`, each twice as long as the one before.

    Args:
        lr: The value at the start of each cycle.
        period: The steps of the first cycle, a multiple of `interval`.
        cycles: How many there are.
        min_lr: The value in a cycle's last interval.
        interval: The value changes once in this many steps.

    Examples:
        >>> schedule = CosineRestarts(1.0, period=3, cycles=2)
        >>> [round(schedule(t), 2) for t in range(9)]
        [1.0, 0.5, 0.0, 1.0, 0.9, 0.65, 0.35, 0.1, 0.0]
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
