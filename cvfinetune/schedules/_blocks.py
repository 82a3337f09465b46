"""Small schedules, and the ways to join them."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from cvfinetune.schedules._base import Schedule


@dataclass(frozen=True)
class Constant(Schedule):
    """`value` at every step.

    Examples:
        >>> Constant(0.1)(500)
        0.1
    """

    value: float

    def __post_init__(self) -> None:
        self._check_numbers("value")

    def _at(self, t: int) -> float:
        return self.value


@dataclass(frozen=True)
class Step(Schedule):
    """Falls in steps: `start * decay**k` after k finished blocks, and never below `floor`.

    Args:
        start: The value during the first block.
        decay: The factor from one block to the next.
        step_sizes: The blocks' lengths in steps, not milestones. A single integer repeats forever.
        floor: The least value.

    Examples:
        >>> halving = Step(1.0, 0.5, [10, 5])
        >>> [halving(t) for t in (9, 10, 15, 1000)]
        [1.0, 0.5, 0.25, 0.25]
    """

    start: float
    decay: float
    step_sizes: Any
    floor: float = 0.0

    def __post_init__(self) -> None:
        self._check_numbers("start", "decay")
        self._check_numbers("floor", most=self.start)
        if isinstance(self.step_sizes, Iterable):
            sizes = tuple(self._whole("each of step_sizes", n) for n in self.step_sizes)
            self._store("step_sizes", sizes)
        else:
            self._check_whole("step_sizes", least=1)

    def _at(self, t: int) -> float:
        if isinstance(self.step_sizes, int):
            blocks = t // self.step_sizes
        else:
            blocks = bisect.bisect_right(list(itertools.accumulate(self.step_sizes)), t)
        return max(self.start * self.decay**blocks, self.floor)


@dataclass(frozen=True)
class Sin(Schedule):
    """Swings between two values, without end: `min(a, b) + |a - b| |sin(pi t / period)|`.

    Args:
        a: One of the two values. The schedule starts at the lower one.
        b: The other.
        period: The steps from one low to the next.

    Examples:
        >>> [Sin(1.0, 3.0, 10)(t) for t in (0, 5)]
        [1.0, 3.0]
    """

    a: float
    b: float
    period: float

    def __post_init__(self) -> None:
        self._check_numbers("a", "b")
        self._check_positive("period")

    def _at(self, t: int) -> float:
        return min(self.a, self.b) + abs((self.a - self.b) * math.sin(math.pi * t / self.period))


@dataclass(frozen=True)
class Shifted(Schedule):
    """Another schedule, moved in time: `schedule(t + k)`.

    Args:
        schedule: Any function of the step.
        k: The steps to skip. A negative k holds the first value for -k steps.

    Examples:
        >>> Shifted(Step(1.0, 0.5, 10), 10)(0)
        0.5
    """

    schedule: Callable[[int], float]
    k: int

    def __post_init__(self) -> None:
        if not callable(self.schedule):
            raise self._refuse(f"{self.schedule!r} is not a function of the step.")
        self._check_whole("k", least=-math.inf)

    def _at(self, t: int) -> float:
        return self.schedule(max(t + self.k, 0))


@dataclass(frozen=True, init=False)
class Sequence(Schedule):
    """Schedules in turn. Each part's clock starts at 0, and the last one's stops at its length.

    Args:
        *pairs: Pairs of a schedule and its length in steps, one by one or as a list.
        parts: The same list as a keyword, which is how a config file gives it.

    Examples:
        >>> late_start = Sequence((Constant(0), 100), (Step(1.0, 0.5, 10), 50))
        >>> [late_start(t) for t in (99, 100, 110)]
        [0.0, 1.0, 0.5]
    """

    parts: tuple[tuple[Callable[[int], float], int], ...]

    def __init__(self, *pairs: Any, parts: Any = None) -> None:
        if parts is None:
            parts = pairs[0] if len(pairs) == 1 and not _is_pair(pairs[0]) else pairs
        parts = list(parts) if isinstance(parts, Iterable) else [parts]
        for pair in parts:
            if not _is_pair(pair):
                raise self._refuse(f"{pair!r} is not a pair of a schedule and its length.")
        self._store("parts", tuple((part, self._whole("a length", n)) for part, n in parts))
        if not any(length for _, length in self.parts):
            raise self._refuse("at least one part must be longer than 0 steps.")

    def _at(self, t: int) -> float:
        *earlier, (last, last_length) = (pair for pair in self.parts if pair[1])
        for schedule, length in earlier:
            if t < length:
                return schedule(t)
            t -= length
        return last(min(t, last_length))


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and callable(value[0])
