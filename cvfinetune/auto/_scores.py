"""Calibration, and how one model is told to be better than another."""

from dataclasses import dataclass

import numpy as np


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def photo_weights(labels: np.ndarray, balanced: bool) -> np.ndarray:
    """They add up to 1. If `balanced`, all classes weigh the same."""
    weights = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
    return weights / weights.sum()


def temperature(logits: np.ndarray, labels: np.ndarray, smoothing: float) -> float:
    """The divisor of the logits that gives the least cross entropy, with smoothed labels."""
    logits = logits.astype(np.float64)
    wanted = (1 - smoothing) * logits[np.arange(len(labels)), labels] + smoothing * logits.mean(1)
    spread = float(logits.std(1).mean()) or 1.0
    low, high = spread / 100, spread * 100
    for _ in range(30):  # the loss is convex in 1 / temperature, so its slope has one root
        middle = (low * high) ** 0.5
        expected = (np.exp(log_softmax(logits / middle)) * logits).sum(1)
        low, high = (middle, high) if expected.mean() > wanted.mean() else (low, middle)
    return middle


@dataclass(frozen=True)
class Score:
    """A model on the validation photos, once its logits are divided by `temperature`."""

    logits: np.ndarray
    labels: np.ndarray
    balanced: bool
    temperature: float

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray, balanced: bool) -> "Score":
        # No mistake in n photos is evidence for a probability of (n + 1) / (n + 2), and not of 1.
        n_photos, n_classes = logits.shape
        smoothing = n_classes / (n_classes - 1) / (n_photos + 2)
        divisor = temperature(logits, labels, smoothing)
        return cls(logits / divisor, labels, balanced, divisor)

    @property
    def mistakes(self) -> np.ndarray:
        return self.logits.argmax(1) != self.labels

    @property
    def losses(self) -> np.ndarray:
        return -log_softmax(self.logits)[np.arange(len(self.labels)), self.labels]

    def summary(self) -> dict[str, float]:
        plain, balanced = (photo_weights(self.labels, balanced) for balanced in (False, True))
        return {
            "accuracy": float(np.mean(~self.mistakes)),
            "balanced_accuracy": min(float(balanced @ ~self.mistakes), 1.0),
            "loss": float((balanced if self.balanced else plain) @ self.losses),
        }

    def beats(self, other: "Score") -> bool:
        """By accuracy where that differs clearly, and otherwise by the loss, which is less noisy.

        With unequal classes both are the balanced ones.
        """
        gain, error = self._mean(other.mistakes.astype(float) - self.mistakes)
        if abs(gain) > 2 * error:
            return gain > 0
        return self._mean(other.losses - self.losses)[0] > 0

    def clear_gain(self, other: "Score") -> float:
        """By how much the loss is lower, less one standard error of that."""
        gain, error = self._mean(other.losses - self.losses)
        return gain - error

    def _mean(self, values: np.ndarray) -> tuple[float, float]:
        """Over the photos, with its standard error."""
        weights = photo_weights(self.labels, self.balanced)
        mean = float(weights @ values)
        return mean, float(np.linalg.norm(weights * (values - mean)))
