"""The classification losses."""

import functools
from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np

from cvfinetune.errors import UserError
from cvfinetune.kernels import check, constant


class CrossEntropy:
    """Softmax cross entropy in float32, for labels or for rows of probabilities.

    It is a plain mean over images, also with `class_weights`, so that the parts of a batch add
    up to the whole. Call it with logits of shape (N, classes), and labels of shape (N,) or
    (N, classes).

    Args:
        label_smoothing: The share of the target that is spread over all classes.
        class_weights: A factor for the images of each class.

    Examples:
        >>> loss = CrossEntropy()(np.zeros((1, 2), np.float32), np.array([0]))
        >>> round(loss.item(), 3)
        0.693
    """

    def __init__(
        self, label_smoothing: float = 0.0, class_weights: Sequence[float] | None = None
    ) -> None:
        self.label_smoothing = label_smoothing
        self.class_weights = class_weights

    def __call__(self, logits: chainer.Variable, labels: Any) -> chainer.Variable:
        logits = F.cast(logits, np.float32)
        n_images, n_rows = logits.shape
        wanted = as_probabilities(labels, n_rows)
        targets = wanted * (1 - self.label_smoothing) + self.label_smoothing / n_rows
        if self.class_weights is not None:
            targets *= (wanted * weights_beside(logits, self.class_weights)).sum(1, keepdims=True)
        return F.sum(F.log_softmax(logits) * targets) / -n_images


def hinge(logits: chainer.Variable, labels: Any, class_weight: Any = None) -> chainer.Variable:
    """One against all: max(0, 1 - margin), summed over the rows and averaged over images."""
    wanted = as_probabilities(labels, logits.shape[1])
    losses = F.relu(1 - F.cast(logits, np.float32) * (2 * wanted - 1))
    if class_weight is not None:
        losses *= (wanted * class_weight).sum(1, keepdims=True)
    return F.sum(losses) / len(logits)


def as_probabilities(labels: Any, n_rows: int) -> Any:
    """Labels as one-hot rows. Rows stay as they are."""
    labels = chainer.as_array(labels)
    if labels.ndim == 2:
        return labels
    check_labels(labels, n_rows)
    xp = chainer.backend.get_array_module(labels)
    return (labels[:, None] == xp.arange(n_rows)).astype(np.float32)


def weights_beside(logits: chainer.Variable, weights: Any) -> Any:
    if logits.xp is np or isinstance(weights, logits.xp.ndarray):
        return logits.xp.asarray(weights, np.float32)
    return constant(np.asarray, weights)


def check_labels(labels: Any, n_rows: int) -> None:
    for label in (labels.min(), labels.max()):
        check(label, functools.partial(check_label, n_rows=n_rows))


def check_label(label: int, n_rows: int) -> None:
    if not 0 <= (label := int(label)) < n_rows:
        raise UserError(
            f"The Dataset gives the label {label}, but the head's rows are 0 to {n_rows - 1}. "
            "Classes are numbered from 0: check --label_shift, and what the Dataset does with it."
        )
