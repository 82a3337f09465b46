"""Linear heads on frozen features. The problem is convex, so it is solved and needs no rate."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import chainer
import numpy as np

from cvfinetune.auto._scores import log_softmax, photo_weights, temperature
from cvfinetune.models import Model

_ITERATIONS, _HISTORY = 40, 8
_ROWS_AT_ONCE = 1024


class Head(NamedTuple):
    W: np.ndarray
    b: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.W.T + self.b

    @classmethod
    def of(cls, model: Model) -> "Head":
        host, layer = chainer.backend.CpuDevice(), model.clf_layer
        return cls(host.send(layer.W.array).copy(), host.send(layer.b.array).copy())

    def temperature_scaled(self, divisor: float) -> "Head":
        return Head(self.W / divisor, self.b / divisor)

    def put_into(self, model: Model) -> None:
        for param, values in zip((model.clf_layer.W, model.clf_layer.b), self, strict=True):
            param.array[...] = model.device.send(values.astype(np.float32))


class Regularisation(NamedTuple):
    """Features are whitened by their covariance within classes before an L2 penalty applies.

    Attributes:
        shrinkage: The share of a multiple of the identity in that covariance.
        penalty: Of half the squared weights, beside the loss summed over the photos.
    """

    shrinkage: float
    penalty: float


REGULARISATIONS = [
    Regularisation(*pair) for pair in [(0.7, 30), (0.3, 30), (0.1, 30), (0.7, 3), (0.7, 300)]
]


class Heads:
    """Makes heads from the training photos' features, which it centres in place."""

    def __init__(self, model: Model, features: np.ndarray, labels: np.ndarray, balanced: bool):
        self._labels, self._weights = labels, photo_weights(labels, balanced).astype(np.float32)
        self._centre = features.mean(0)
        features -= self._centre
        self._features, width = features, features.shape[1]
        self._means = np.stack([features[labels == n].mean(0) for n in range(model.n_classes)])
        self._within = np.zeros((width, width))
        for start in range(0, len(labels), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            residuals = features[rows] - self._means[labels[rows]]
            self._within += residuals.T @ residuals / len(labels)
        # With one photo for each class, only the means vary.
        variance = self._within.trace() / width + 1e-2 * np.mean(self._means**2) + 1e-12
        self._prior = np.full(width, variance) / np.square(model.feature_weights)
        self._whitenings: dict[float, np.ndarray] = {}

    def logistic(self, regularisation: Regularisation) -> Head:
        """Logistic regression."""
        whiten = self._whitening(regularisation.shrinkage)
        features, labels, weights = self._features, self._labels, self._weights
        decay, each = regularisation.penalty / len(labels), np.arange(len(labels))

        def loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
            w, b = x[:, :-1], x[:, -1]
            logs = log_softmax(features @ (w @ whiten).T + b)
            errors = np.exp(logs)
            errors[each, labels] -= 1
            errors *= weights[:, None]
            loss = decay / 2 * np.vdot(w, w) - weights @ logs[each, labels]
            return float(loss), np.c_[errors.T @ features @ whiten.T + decay * w, errors.sum(0)]

        x = _minimise(loss_and_gradient, np.zeros((len(self._means), len(whiten) + 1), np.float32))
        return self._uncentred(x[:, :-1] @ whiten, x[:, -1])

    def discriminant(self, shrinkage: float, smoothing: float) -> Head:
        """Linear discriminant analysis, as sure as training with smoothed labels would make it."""
        whiten = self._whitening(shrinkage)
        means = self._means @ whiten.T
        w, b = (
            means @ whiten,
            np.log(np.bincount(self._labels, self._weights)) - (means**2).sum(1) / 2,
        )
        w, b = w - w.mean(0), b - b.mean()
        divisor = temperature(Head(w, b)(self._features), self._labels, smoothing)
        return self._uncentred(w, b).temperature_scaled(divisor)

    def _whitening(self, shrinkage: float) -> np.ndarray:
        if shrinkage not in self._whitenings:
            covariance = (1 - shrinkage) * self._within + shrinkage * np.diag(self._prior)
            root = np.linalg.cholesky(covariance)
            self._whitenings[shrinkage] = np.linalg.inv(root).astype(np.float32)
        return self._whitenings[shrinkage]

    def _uncentred(self, w: np.ndarray, b: np.ndarray) -> Head:
        return Head(w, b - w @ self._centre)


def _minimise(
    function: Callable[[np.ndarray], tuple[float, np.ndarray]], x: np.ndarray
) -> np.ndarray:
    """L-BFGS with backtracking. SciPy's would be the package's largest dependency."""
    value, gradient = function(x)
    history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_HISTORY)
    for _ in range(_ITERATIONS):
        step, shares = -gradient, []
        for s, y in reversed(history):
            shares.append(np.vdot(s, step) / np.vdot(s, y))
            step -= shares[-1] * y
        if history:
            s, y = history[-1]
            step *= np.vdot(s, y) / np.vdot(y, y)
        for (s, y), share in zip(history, reversed(shares), strict=True):
            step += (share - np.vdot(y, step) / np.vdot(s, y)) * s
        for _ in range(20):
            new_value, new_gradient = function(x + step)
            if new_value <= value + 1e-4 * np.vdot(gradient, step):
                break
            step /= 2
        if not (new_value < value * (1 - 1e-5) and np.vdot(step, new_gradient - gradient) > 0):
            break
        history.append((step, new_gradient - gradient))
        x, value, gradient = x + step, new_value, new_gradient
    return x
