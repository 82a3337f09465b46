"""What all schedules share: the call, and the checks of their arguments."""

import abc
import math
from collections.abc import Collection
from fractions import Fraction
from numbers import Real
from typing import Any

from cvfinetune.errors import UserError, nearest


class Schedule(abc.ABC):
    """Base of the built-in schedules, which are frozen dataclasses.

    `schedule(t)` is the value for the update that follows `t` finished ones. Nothing requires this
    class: any function of the step serves as a schedule.
    """

    def __call__(self, t: int) -> float:
        return float(self._at(max(t, 0)))

    @abc.abstractmethod
    def _at(self, t: int) -> float: ...

    def _refuse(self, problem: str) -> UserError:
        return UserError(f"{type(self).__name__}: {problem}")

    def _store(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _number(self, name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (is_number and math.isfinite(value) and least <= value <= most):
            bounds = f" from {least} to {most}" if most < math.inf else f" of at least {least}"
            bounds = "" if least == -math.inf else bounds
            raise self._refuse(f"{name} must be a finite number{bounds}, not {value!r}.")
        return value if isinstance(value, int) else float(value)

    def _whole(self, name: str, value: Any, least: float = 0) -> int:
        if self._number(name, value, least) % 1:
            raise self._refuse(f"{name} must be a whole number, not {value!r}.")
        return int(value)

    def _check_numbers(self, *names: str, most: float = math.inf) -> None:
        for name in names:
            self._store(name, self._number(name, getattr(self, name), most=most))

    def _check_positive(self, *names: str) -> None:
        self._check_numbers(*names)
        for name in names:
            if getattr(self, name) == 0:
                raise self._refuse(f"{name} must be greater than 0.")

    def _check_whole(self, *names: str, least: float = 0) -> None:
        for name in names:
            self._store(name, self._whole(name, getattr(self, name), least))

    def _check_choice(self, name: str, choices: Collection[str]) -> None:
        if (value := getattr(self, name)) not in choices:
            raise self._refuse(f"there is no {name} {value!r}. {nearest(value, choices)}")


def share_of(total: int, ratio: float) -> Fraction:
    """The product as it is on paper: in floating point, 100 * 0.29 is below 29."""
    return total * Fraction(ratio).limit_denominator(10**9)


def half_cosine(progress: float) -> float:
    """Falls from 1 to 0 as progress goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2
