"""A stock classifier's step as a CUDA graph, which is trusted once it has matched an eager step."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import chainer
import cupy
import numpy as np

from cvfinetune.kernels import AtomicSums, Check, arithmetic, thawed_class
from cvfinetune.kernels.cuda import Graph, has_room_for_graph
from cvfinetune.models import Classifier
from cvfinetune.optimizers._fused import same_objects

_logger = logging.getLogger(__name__)
# Of what a step changes. Timed algorithms may add in another order each time.
_TOLERANCE, _ROUNDING = 0.02, 1e-6
_MOST_TRIALS = 16  # a step that overflows proves nothing, and the loss scale soon ends those


class Outcome(NamedTuple):
    """What a step leaves on the GPU for the host."""

    metrics: dict[str, tuple[Any, float]]  # with their weights
    checks: list[Check]
    decision: Any = None

    def copy(self) -> "Outcome":
        """With metrics that the next replay leaves alone."""
        return self._replace(metrics={k: (mean.copy(), n) for k, (mean, n) in self.metrics.items()})


Work = Callable[..., Outcome]


def is_replayable(target: chainer.Link) -> bool:
    """Whether no Python of a user's runs in its step: a graph would run that only once."""
    if not isinstance(target, Classifier) or not _is_ours(target.loss_func):
        return False
    return all(
        _is_ours(thawed_class(link))
        and not link._local_link_hooks
        and not any(callable(getattr(type(link), name, None)) for name in vars(link))
        for link in target.links()
    )


def _is_ours(thing: Any) -> bool:
    """A subclass does not inherit `replayable`, since it may change what the class promised."""
    packages = "cvfinetune.", "cvmodelz.", "chainer.link"
    module = getattr(thing, "__module__", None) or ""
    return module.startswith(packages) or getattr(thing, "__dict__", {}).get("replayable", False)


class Replay:
    """Runs steps. The first kind that comes twice in a row is recorded, and from then on replayed.

    Any other, such as an epoch's short last batch, runs eagerly. A change to a link or to the
    settings of the passes drops the graph.
    """

    def __init__(self, target: chainer.Link, state: Sequence[cupy.ndarray]) -> None:
        self._target, self._state = target, state
        self._links: list[chainer.Link] = []
        self._watched: list[Any] = []
        self._settings: Hashable = None
        self._graph: Graph[Outcome] | None = None
        self._kind: Hashable = None  # of the graph, or without one of the latest step
        self._trials_left = 0
        self._has_failed = False

    @property
    def is_recorded(self) -> bool:
        return self._graph is not None

    def __call__(self, work: Work, inputs: Sequence[cupy.ndarray], variant: Hashable) -> Outcome:
        """`variant` names all that `work` depends on, but the classifier and the inputs."""
        hooks = chainer.get_function_hooks().keys() - {AtomicSums.name}
        if self._has_failed or hooks or chainer._get_link_hooks() or chainer.is_debug():
            return work(*inputs)
        settings = self._current_settings()
        if settings != self._settings or not same_objects(self._parts(), self._watched):
            self._links = list(self._target.links())
            self._settings, self._watched = settings, self._parts()
            self._graph = self._kind = None
            self._trials_left = _MOST_TRIALS * is_replayable(self._target)

        kind = variant, *((array.shape, array.dtype) for array in inputs)
        if self._graph:
            return self._graph.replay(inputs).copy() if kind == self._kind else work(*inputs)
        repeats, self._kind = kind == self._kind, kind
        return self._tried(work, inputs) if repeats and self._trials_left else work(*inputs)

    def _tried(self, work: Work, inputs: Sequence[cupy.ndarray]) -> Outcome:
        """Makes the step eagerly, and again as a graph. The eager one's result stays."""
        if not has_room_for_graph(4 * sum(array.nbytes for array in self._state)):
            self._trials_left = 0
            _logger.info("Steps run without a CUDA graph: it would not fit into the free memory.")
            return work(*inputs)
        self._trials_left -= 1
        before = [array.copy() for array in self._state]
        outcome = work(*inputs)
        if not math.isfinite(sum(map(_norm, self._state))):
            return outcome
        eager = [array.copy() for array in self._state]
        self._has_failed = True
        try:
            graph = Graph(work, inputs)
            self._restore(before)
            metrics = graph.replay(inputs).metrics
            arrays = [*zip(self._state, eager, before, strict=True)]
            arrays += [(metrics[k][0], mean, 0) for k, (mean, _) in outcome.metrics.items()]
            if not all(_agrees(*each) for each in arrays):
                raise RuntimeError("its first replay differed from the eager step")
            self._graph, self._has_failed = graph, False
        except NotImplementedError as reason:  # CuPy's random numbers, and its matrix products
            _logger.info("Steps run without a CUDA graph, which cannot hold them all (%s).", reason)
        except (RuntimeError, MemoryError) as reason:
            _logger.warning("The CUDA graph is left out, and steps run without it: %s.", reason)
        finally:
            self._restore(eager)
        return outcome

    def _restore(self, values: Sequence[cupy.ndarray]) -> None:
        for array, value in zip(self._state, values, strict=True):
            array[...] = value

    def _current_settings(self) -> Hashable:
        config, loss = chainer.config, getattr(self._target, "loss_func", None)
        weights = getattr(loss, "class_weights", None)
        is_copied = weights is not None and not isinstance(weights, cupy.ndarray)
        numbers = np.asarray(weights).tobytes() if is_copied else None
        return config.train, config.enable_backprop, arithmetic(), numbers

    def _parts(self) -> list[Any]:
        """Whatever a link holds, so that a new decay, stride or frozen statistic shows."""
        parts = chainer.reporter._get_reporters()[-1:]
        parts += getattr(getattr(self._target, "loss_func", None), "__dict__", {}).values()
        for link in self._links:
            parts += vars(link).values()
            parts += type(link), *(link._local_link_hooks or ())
        return parts


def _agrees(replayed: cupy.ndarray, eager: cupy.ndarray, before: Any) -> bool:
    if arithmetic().deterministic:
        return bool((replayed == eager).all())
    limit = _TOLERANCE * _norm(eager - before) + _ROUNDING * _norm(eager)
    return _norm(replayed - eager) <= limit


def _norm(array: cupy.ndarray) -> float:
    return float((array * array).sum()) ** 0.5
