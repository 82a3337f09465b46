"""Schedules by name, for flags and config files."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from cvfinetune.errors import UserError, nearest
from cvfinetune.schedules._blocks import Constant, Sequence, Shifted, Sin, Step
from cvfinetune.schedules._recipes import Annealing, CosineRestarts, OneCycle, TriStage

_Factory = Callable[..., Callable[[int], float]]

# The schedules keep the argument names of the libraries that they come from.
_PEAK_NAMES = ("lr", "start_lr", "max_val", "start", "value")
_LENGTH_NAMES = ("total_steps", "total_iters", "nsteps")
_STAGE_LENGTHS = {"warmup_steps", "hold_steps", "decay_steps"}

_factories: dict[str, _Factory] = {
    "annealing": Annealing,
    "constant": Constant,
    "cosine_restarts": CosineRestarts,
    "one_cycle": OneCycle,
    "sequence": Sequence,
    "shifted": Shifted,
    "sin": Sin,
    "step": Step,
    "tri_stage": TriStage,
}


def register(name: str, factory: _Factory) -> None:
    """Makes a schedule known by a name, for `--schedule`, config files and `create`.

    Args:
        name: One that is not yet taken.
        factory: Takes the schedule's arguments as keywords, and returns a function of the step.
            `create` says which argument names are filled in for it.

    Examples:
        >>> register("linear_fall", lambda lr, total_steps: lambda t: lr * (1 - t / total_steps))
        >>> create("linear_fall", peak=2.0, total_steps=100)(25)
        1.5
    """
    if name in _factories:
        raise UserError(f"There is already a schedule named {name!r}.")
    _factories[name] = factory


def registered() -> dict[str, _Factory]:
    """Every known schedule's factory, by name."""
    return dict(_factories)


def create(
    spec: str | Mapping[str, Any], *, peak: float | None = None, total_steps: int | None = None
) -> Callable[[int], float]:
    """Builds a schedule from its description, as a config file has it.

    Args:
        spec: A name, or a mapping of `name` and the schedule's arguments. An argument that is such
            a mapping is built too.
        peak: Fills in an absent argument named lr, start_lr, max_val, start or value.
        total_steps: Fills in an absent argument named total_steps, total_iters or nsteps.

    Returns:
        A function of the step.

    Examples:
        >>> create({"name": "one_cycle", "pct_start": 0.1}, peak=0.5, total_steps=100)(10)
        0.5
    """
    arguments: dict[str, Any] = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name = arguments.pop("name", None)
    if name is None:
        raise UserError(f"The schedule {spec!r} needs a `name`, one of: {', '.join(_factories)}.")
    if str(name) not in _factories:
        raise UserError(f"There is no schedule {name!r}. {nearest(name, _factories)}")
    signature = inspect.signature(_factories[name])
    arguments = {key: _built(value, peak, total_steps) for key, value in arguments.items()}
    length = None if _STAGE_LENGTHS & arguments.keys() else total_steps
    for names, value in ((_PEAK_NAMES, peak), (_LENGTH_NAMES, length)):
        for key in signature.parameters.keys() & names if value is not None else ():
            arguments.setdefault(key, value)
    try:
        signature.bind_partial(**arguments)  # a misspelt argument says more than a missing one
        signature.bind(**arguments)
    except TypeError as error:
        known = ", ".join(signature.parameters)
        raise UserError(f"Schedule {name!r}: {error}. Its arguments are: {known}.") from None
    return _factories[name](**arguments)


def _built(value: Any, peak: float | None, total_steps: int | None) -> Any:
    match value:
        case {"name": _}:
            return create(value, peak=peak, total_steps=total_steps)
        case [{"name": _} as part, length]:
            return create(part, peak=peak, total_steps=length or 1), length
        case list():
            return [_built(item, peak, total_steps) for item in value]
    return value
