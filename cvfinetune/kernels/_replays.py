"""Repeated inference skips a unit's checks, which take a tenth of a single image's time.

Inside `fixed_weights`, the first call of a unit notes which kernels it came to. If those alone led
from its inputs to its result, later calls with the same links and shapes just run them again.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec

import chainer
import numpy as np

from cvfinetune.kernels import _rounded
from cvfinetune.kernels._backends import selected_backend
from cvfinetune.kernels._fixed_weights import kept_for
from cvfinetune.kernels._precision import arithmetic

_P = ParamSpec("_P")
_FLOWING = ("x", "residual")  # the inputs of units and nodes that are not weights


def is_observed() -> bool:
    return bool(chainer.get_function_hooks()) or chainer.is_debug()


def is_hooked(link: Any) -> bool:
    return bool("forward" in vars(link) or link.local_link_hooks or chainer._get_link_hooks())


class _Step(NamedTuple):
    node_class: type
    state: dict[str, Any]
    weights: dict[str, np.ndarray]
    places: dict[str, int]  # among the unit's inputs and the results of the steps before


class Notes:
    def __init__(self, inputs: list[Any]) -> None:
        self._values, self._steps, self._is_whole = list(inputs), list[_Step](), True

    def add(self, node: Any, state: dict[str, Any], inputs: dict[str, Any], result: Any) -> None:
        known = {id(value): place for place, value in enumerate(self._values)}
        places = {name: known.get(id(inputs[name]), -1) for name in _FLOWING if name in inputs}
        weights = {name: chainer.as_array(w) for name, w in inputs.items() if name not in places}
        self._is_whole &= -1 not in places.values()
        self._steps.append(_Step(type(node), state, weights, places))
        self._values.append(result)

    def steps_to(self, result: Any) -> list[_Step]:
        return self._steps if self._is_whole and result is self._values[-1] else []


notes: ContextVar[Notes | None] = ContextVar("notes", default=None)


def replayed(unit: Callable[_P, chainer.Variable]) -> Callable[_P, chainer.Variable]:
    """For a unit whose first argument is x, and which may have the keyword `residual`."""

    @functools.wraps(unit)
    def run(*args: _P.args, **options: _P.kwargs) -> chainer.Variable:
        inputs: list[Any] = [
            *args[:1],
            *(options[k] for k in _FLOWING if options.get(k) is not None),
        ]
        others = [*args[1:], *(v for k, v in options.items() if k not in _FLOWING)]
        if not _may_replay(inputs, others):
            return unit(*args, **options)
        shapes = [(x.shape, x.dtype, x is inputs[0]) for x in inputs]
        named = (id(v) if isinstance(v, chainer.Variable | np.ndarray) else v for v in others)
        kept = kept_for(unit, selected_backend(), arithmetic(), tuple(options), *shapes, *named)
        if kept:
            return kept["replay"](inputs) if kept["replay"] else unit(*args, **options)
        token = notes.set(noted := Notes(inputs))
        try:
            y = unit(*args, **options)
        finally:
            notes.reset(token)
        if kept is not None:
            steps = noted.steps_to(y)
            kept["replay"] = steps and _replay(steps, y.requires_grad)
            kept["arguments"] = others  # or their ids could come to name others
        return y

    return run


def _may_replay(inputs: list[Any], others: list[Any]) -> bool:
    return (
        not (chainer.config.enable_backprop or chainer.config.train or is_observed())
        and notes.get() is None  # a unit inside another becomes part of that one's notes
        and all(isinstance(_rounded.outline(x), np.ndarray) for x in inputs)
        and not any(any(map(is_hooked, v.links())) for v in others if isinstance(v, chainer.Link))
    )


def _replay(steps: list[_Step], requires_grad: bool) -> Callable[[list[Any]], chainer.Variable]:
    def compute(*arrays: np.ndarray) -> np.ndarray:
        values = list(arrays)
        for node_class, state, weights, places in steps:
            node: Any = object.__new__(node_class)  # a node holds on to the arrays that it has seen
            vars(node).update(state)
            values.append(node.compute(**weights, **{n: values[i] for n, i in places.items()}))
        return values[-1]

    backend = steps[0].state["backend"]
    read, repeated = (
        _rounded.reader(backend),
        getattr(backend, "Repeated", functools.partial)(compute),
    )
    return lambda inputs: _rounded.variable(repeated(*map(read, inputs)), requires_grad)
