"""Reported values, averaged over images and not over batches."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import chainer

from cvfinetune._ranks import Ranks


class Means:
    """Running means, in float64, of the scalars in observations.

    A value that is added once, or always the same, comes out unrounded. An object that only
    poses as a scalar, to compute a whole epoch's metric once it is divided, is summed and divided
    as Chainer's summaries do it, unless `numbers_only`. Numbers on a GPU stay there until `result`.
    """

    def __init__(self, numbers_only: bool = False) -> None:
        self._numbers_only = numbers_only
        self._sums: dict[str, tuple[Any, float]] = {}
        self._means: dict[str, tuple[Any, float]] = {}  # the mean, and its weight

    def add(self, observation: Mapping[str, Any], images: int) -> None:
        for name, reported in observation.items():
            # As in Chainer's summaries, a pair is a value with its own weight.
            is_pair = isinstance(reported, tuple) and len(reported) == 2
            value, weight = map(chainer.as_array, reported if is_pair else (reported, images))
            if not (isinstance(value, Real) or getattr(value, "ndim", None) == 0) or not weight:
                continue
            if hasattr(value, "__float__"):
                on_gpu = isinstance(value, chainer.backends.cuda.ndarray)
                number, total = value.astype("float64") if on_gpu else float(value), float(weight)
                if name in self._means:
                    mean, before = self._means[name]
                    total += before
                    number = mean + (number - mean) * (float(weight) / total)
                self._means[name] = number, total
            elif not self._numbers_only:
                so_far, total = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = so_far + weight * value, total + weight

    def result(self, ranks: Ranks | None = None) -> dict[str, float]:
        """The means, over all `ranks` if those are given."""
        joint = Means()
        own = self._read() | {name: (float(x / n), n) for name, (x, n) in self._sums.items()}
        for means in ranks.gather(own) if ranks else [own]:
            joint.add(means, 1)
        return {name: mean for name, (mean, _) in joint._means.items()}

    def unread(self) -> dict[str, tuple[Any, float]]:
        """The means of the numbers, each where it is, with their weights."""
        return dict(self._means)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        stored = json.loads(serializer("means", json.dumps(self._read())))
        self._means = {name: (mean, weight) for name, (mean, weight) in stored.items()}

    def _read(self) -> dict[str, tuple[float, float]]:
        return {name: (float(mean), weight) for name, (mean, weight) in self._means.items()}


@contextlib.contextmanager
def observed() -> Iterator[dict[str, Any]]:
    """Collect what is reported inside the block, apart from the trainer's observation."""
    observation: dict[str, Any] = {}
    reporters = chainer.reporter._get_reporters()
    with reporters[-1].scope(observation) if reporters else contextlib.nullcontext():
        yield observation
