"""What Chainer's optimizers know, but have no public way to tell."""

import math
from numbers import Real
from typing import Any, TypeVar

import chainer

from cvfinetune.errors import UserError

T = TypeVar("T")


def named_hooks(optimizer: chainer.Optimizer) -> dict[str, Any]:
    return {**optimizer._hookable._pre_update_hooks, **optimizer._hookable._post_update_hooks}


def hooks_of(optimizer: chainer.Optimizer, kind: type[T]) -> list[T]:
    return [hook for hook in named_hooks(optimizer).values() if isinstance(hook, kind)]


def rate_name(optimizer: chainer.Optimizer) -> str:
    """`lr`, or Adam's `alpha`. RMSprop has both, and its `alpha` is no rate."""
    for name in ("lr", "alpha"):
        if hasattr(optimizer.hyperparam, name):
            return name
    raise UserError(f"{type(optimizer).__name__} has no learning rate.")


def base_rate(optimizer: chainer.Optimizer) -> float:
    return getattr(optimizer.hyperparam, rate_name(optimizer))


def is_trained(param: chainer.Parameter) -> bool:
    rule = param.update_rule
    return rule is not None and rule.enabled and param.array is not None


def checked_amount(name: str, value: Any, most: float = math.inf) -> float:
    if not (isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= most):
        bounds = "of at least 0" if most == math.inf else f"from 0 to {most}"
        raise UserError(f"{name} must be a number {bounds}, not {value!r}.")
    return float(value)
