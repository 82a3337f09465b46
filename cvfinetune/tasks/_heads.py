"""Linear heads on frozen features. The problem is convex, so it is solved and needs no rate."""

from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import chainer
import numpy as np

_ITERATIONS, _HISTORY = 40, 8
_ROWS_AT_ONCE = 1024


class Head(NamedTuple):
    W: np.ndarray
    b: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.W.T + self.b

    @classmethod
    def of(cls, layer: chainer.Link) -> "Head":
        host = chainer.backend.CpuDevice()
        return cls(host.send(layer.W.array).copy(), host.send(layer.b.array).copy())

    def temperature_scaled(self, divisor: float) -> "Head":
        return Head(self.W / divisor, self.b / divisor)

    def put_into(self, layer: chainer.Link) -> None:
        for param, values in zip((layer.W, layer.b), self, strict=True):
            param.array[...] = layer.device.send(values.astype(np.float32))


class Regularisation(NamedTuple):
    """Features are whitened by their covariance before an L2 penalty applies.

    Attributes:
        shrinkage: The share of a multiple of the identity in that covariance.
        penalty: Of half the squared weights, beside the loss summed over the photos.
    """

    shrinkage: float
    penalty: float


class Heads:
    """Makes heads for a model's task from the training photos' features, which it centres in place.

    It minimises the task's own loss, so a new task needs nothing of its own here.
    """

    regularisations: ClassVar = [
        *(Regularisation(shrinkage, 30) for shrinkage in (0.7, 0.3, 0.1)),
        *(Regularisation(0.7, penalty) for penalty in (3, 300)),
    ]
    """The first is taken unless validation clearly prefers another."""

    trial_loss: ClassVar[Callable[..., chainer.Variable] | None] = None
    """In place of the task's loss, one that ignores what `after_training` makes up for."""

    def __init__(self, model: Any, features: np.ndarray, targets: np.ndarray, balanced: bool):
        self._task, self._n_rows = model.task, model.n_classes
        self._targets, self._balanced = targets, balanced
        self._centre = features.mean(0)
        features -= self._centre
        self._features, width = features, features.shape[1]
        trust = np.resize(model.feature_weights, width)  # a head may be tried without the maxima
        # The best head lies in the span of the photos, and a small one is far quicker to whiten.
        self._axes = None
        if 2 * len(features) < width:
            self._axes = np.linalg.qr((features * trust).T)[0].T * trust
        size, squares = width if self._axes is None else len(self._axes), 0.0
        self._covariance = np.zeros((size, size))
        for start in range(0, len(targets), _ROWS_AT_ONCE):
            noise = self._noise(slice(start, start + _ROWS_AT_ONCE))
            squares += float(np.square(noise).sum(dtype=np.float64))
            noise = noise if self._axes is None else noise @ self._axes.T
            self._covariance += noise.T @ noise / len(targets)
        variance = squares / len(targets) / width + self._least_variance() + 1e-12
        self._prior = variance / (np.square(trust) if self._axes is None else np.ones(size))
        self._whitenings: dict[float, np.ndarray] = {}

    def solved(self, regularisation: Regularisation, around: Head | None = None) -> Head:
        """The penalty is on the distance from `around`, or else from zero."""
        whiten, features = self._whitening(regularisation.shrinkage), self._features
        decay = regularisation.penalty / len(features)
        given = features @ around.W.T + around(self._centre) if around else 0

        def loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
            w, b = x[:, :-1], x[:, -1]
            loss, errors = self._loss_and_errors(features @ (w @ whiten).T + b + given)
            loss = decay / 2 * np.vdot(w, w) + loss
            return float(loss), np.c_[errors.T @ features @ whiten.T + decay * w, errors.sum(0)]

        x = _minimise(loss_and_gradient, np.zeros((self._n_rows, len(whiten) + 1), np.float32))
        head = self._uncentred(x[:, :-1] @ whiten, x[:, -1])
        return Head(head.W + around.W, head.b + around.b) if around else head

    def to_train(self, smoothing: float) -> Head:
        """The head from which training starts."""
        return self.solved(self.regularisations[0])

    def to_relearn(self, smoothing: float) -> Head:
        """The same where these features fit poorly, so that training has to change them much."""
        return self.to_train(smoothing)

    def after_training(self, trained: Head, smoothing: float) -> dict[str, Head]:
        """By name, the heads that may replace the `trained` one. The first is the usual choice."""
        return {"refitted": self.to_train(smoothing)}

    def _loss_and_errors(self, logits: np.ndarray) -> tuple[Any, np.ndarray]:
        """The mean over the photos, summed over the rows, and its gradient."""
        weights = self._task.balancing(self._targets, self._n_rows) if self._balanced else None
        with chainer.force_backprop_mode():
            loss = self._task.loss(0, weights)(x := chainer.Variable(logits), self._targets)
            loss.backward()
        return loss.array * self._n_rows, x.grad * self._n_rows

    def _noise(self, photos: slice) -> np.ndarray:
        """The part of the features that whitening is to even out."""
        return self._features[photos]

    def _least_variance(self) -> float:
        return 0.0

    def _whitening(self, shrinkage: float) -> np.ndarray:
        if shrinkage not in self._whitenings:
            covariance = (1 - shrinkage) * self._covariance + shrinkage * np.diag(self._prior)
            whiten = np.linalg.inv(np.linalg.cholesky(covariance))
            whiten = whiten if self._axes is None else whiten @ self._axes
            self._whitenings[shrinkage] = whiten.astype(np.float32)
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
