"""Mixins by which a dataset makes its own iterator."""

import enum
import functools
from typing import Any

import numpy as np

from cvdatasets.utils import new_iterator
from cvfinetune.data import Loader


class SamplingType(enum.Enum):
    undersample = enum.auto()
    oversample = enum.auto()


class IteratorMixin:
    def new_iterator(self, **kwargs: Any) -> tuple[Loader, int]:
        return new_iterator(self, **kwargs)


class SamplingMixin(IteratorMixin):
    """Evens out the classes of each shuffled epoch.

    Oversampling draws `sampling_count` images, with replacement, of each class that has fewer.
    Undersampling draws so many of each class that has more. The count is held between the
    smallest class and the largest; without one, all classes come out equal.
    """

    labels: np.ndarray

    def __init__(
        self,
        *args: Any,
        sampling_type: SamplingType | None = None,
        sampling_count: int = -1,
        **kwargs: Any,
    ) -> None:
        self._sampling_type, self._sampling_count = sampling_type, sampling_count
        super().__init__(*args, **kwargs)

    def new_iterator(self, **kwargs: Any) -> tuple[Loader, int]:
        if self._sampling_type and kwargs.get("shuffle", True):
            labels = self.labels
            classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
            kwargs["sampler"] = functools.partial(self._draw, classes)
        return super().new_iterator(**kwargs)

    def _draw(self, classes: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        sizes, count = [len(indices) for indices in classes], self._sampling_count
        if self._sampling_type is SamplingType.oversample:
            count = min(count, max(sizes)) if count > 0 else max(sizes)
            drawn = [rng.choice(c, count) if len(c) < count else c for c in classes]
        else:
            drawn = [rng.permutation(c)[: max(count, min(sizes))] for c in classes]
        return rng.permutation(np.concatenate(drawn))
