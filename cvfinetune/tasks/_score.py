"""How one model is told to be better than another."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Score:
    """A calibrated model on the validation photos.

    Attributes:
        task: With what it has learnt from them.
        logits: Divided by `temperature`, as the head is to be.
        losses: Of each photo.
        figures: The metrics, by name.
        mistakes: Whether each photo is wrong, for a task in which it is either right or wrong.
        weights: Of the photos, adding up to 1. By default they are equal.
    """

    task: Any
    logits: np.ndarray
    losses: np.ndarray
    figures: dict[str, float]
    mistakes: np.ndarray | None = None
    weights: np.ndarray | None = None
    temperature: float = 1.0

    def beats(self, other: "Score") -> bool:
        """By the mistakes where they differ clearly, and otherwise by the less noisy loss."""
        if self.mistakes is not None and other.mistakes is not None:
            gain, error = self._mean(other.mistakes.astype(float) - self.mistakes)
            if abs(gain) > 2 * error:
                return gain > 0
        return self._mean(other.losses - self.losses)[0] > 0

    def clear_gain(self, other: "Score", errors: float = 1) -> float:
        """By how much the loss is lower, less so many standard errors of that."""
        gain, error = self._mean(other.losses - self.losses)
        return gain - errors * error

    def _mean(self, values: np.ndarray) -> tuple[float, float]:
        """Over the photos, with its standard error."""
        weights = np.full(len(values), 1 / len(values)) if self.weights is None else self.weights
        mean = float(weights @ values)
        return mean, float(np.linalg.norm(weights * (values - mean)))
