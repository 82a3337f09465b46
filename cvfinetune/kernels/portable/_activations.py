"""Activations. Each is a gate, or x times a gate, and a gate is a clipped line or a tanh."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cvfinetune.kernels._host_images import nhwc
from cvfinetune.kernels.portable._arrays import BLOCK, like, readable

_SATURATED = 6.0  # from here on, a gate with higher powers is 1 in float32


class _Line(NamedTuple):
    """slope * x + offset, held between 0 and `top`."""

    slope: float
    offset: float
    top: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x * self.slope + self.offset if self.offset else x, 0, self.top)

    def derivative(self, x: np.ndarray, gate: np.ndarray) -> np.ndarray:
        return ((gate > 0) & (gate < self.top)) * np.float32(self.slope)


class _Tanh(NamedTuple):
    """(1 + tanh(a x + b x^3 + ...)) / 2. NumPy's tanh is vectorised, and it has no erf."""

    factors: tuple[float, ...]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if len(self.factors) == 1:
            gate = x * self.factors[0]
        else:
            x = np.clip(x, -_SATURATED, _SATURATED)
            gate = _even_polynomial(x, self.factors)
            gate *= x
        np.tanh(gate, out=gate)
        gate *= 0.5
        gate += 0.5
        return gate

    def derivative(self, x: np.ndarray, gate: np.ndarray) -> np.ndarray:
        factors = [2 * (2 * n + 1) * factor for n, factor in enumerate(self.factors)]
        slope = 1 - gate
        slope *= gate
        if len(factors) == 1:
            return slope * factors[0]
        return slope * _even_polynomial(np.clip(x, -_SATURATED, _SATURATED), tuple(factors))


def _even_polynomial(x: np.ndarray, factors: tuple[float, ...]) -> np.ndarray:
    square = x * x
    total = square * factors[-1]
    for factor in factors[-2:0:-1]:
        total += factor
        total *= square
    total += factors[0]
    return total


def _normal_distribution() -> _Tanh:
    """By least squares, to 3e-8."""
    x = np.linspace(0.01, _SATURATED, 300)
    erf = np.array([math.erf(each * 0.5**0.5) for each in x])
    weights = 1 - erf**2 + 1e-7  # how far an error inside the tanh moves it
    powers = np.arange(1, 15, 2)
    terms = (x[:, None] / _SATURATED) ** powers * weights[:, None]
    factors = np.linalg.lstsq(terms, np.arctanh(erf) * weights)[0] / _SATURATED**powers
    return _Tanh(tuple(factors.tolist()))


@functools.cache
def _gates() -> dict[str, tuple[_Line | _Tanh, bool]]:
    """Each with whether it multiplies x."""
    hard, logistic, root = _Line(1 / 6, 0.5, 1), _Tanh((0.5,)), (2 / math.pi) ** 0.5
    return {
        "relu": (_Line(1, 0, math.inf), False),
        "relu6": (_Line(1, 0, 6), False),
        "hard_sigmoid": (hard, False),
        "hard_swish": (hard, True),
        "sigmoid": (logistic, False),
        "silu": (logistic, True),
        "quick_gelu": (_Tanh((0.851,)), True),
        "gelu_tanh": (_Tanh((root, 0.044715 * root)), True),
        "gelu": (_normal_distribution(), True),
    }


def _pieces(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    rows = [(nhwc(each) if each.ndim == 4 else each).reshape(-1) for each in arrays]
    for start in range(0, len(rows[0]), BLOCK):
        yield [row[start : start + BLOCK] for row in rows]


def activate(x: np.ndarray, name: str, out: np.ndarray | None = None) -> np.ndarray:
    """`out` may be x."""
    (gate, multiplies), y = _gates()[name], like(x) if out is None else out
    for piece, result in _pieces(readable(x), y):
        np.multiply(gate(piece), piece if multiplies else 1, out=result)
    return y


def activation_gradient(gy: np.ndarray, x: np.ndarray, name: str) -> np.ndarray:
    (gate, multiplies), gx = _gates()[name], like(x)
    for piece, g, result in _pieces(readable(x), readable(gy), gx):
        slope = gate.derivative(piece, opened := gate(piece))
        if multiplies:
            slope *= piece
            slope += opened
        np.multiply(slope, g, out=result)
    return gx
