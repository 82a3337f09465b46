"""What the hooks add up to, for people to read."""

from collections.abc import Callable
from dataclasses import dataclass

import chainer

from cvfinetune.optimizer_hooks._decay import GroupedWeightDecay
from cvfinetune.optimizer_hooks._optimizer import hooks_of
from cvfinetune.optimizer_hooks._rates import RateGroup, rate_groups


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters, by path, that the next update treats alike.

    Attributes:
        name: Its keywords and stage, `default` or `frozen`, and `(no decay)` if it is spared.
        params: The parameters, by path.
        rate: The learning rate of the next update.
        decay: The weight decay.
    """

    name: str
    params: dict[str, chainer.Parameter]
    rate: float
    decay: float


def parameter_groups(optimizer: chainer.Optimizer) -> list[ParameterGroup]:
    """Lists what an optimizer's hooks add up to: which parameters get which rate and decay.

    Args:
        optimizer: One that has been set up with its model.

    Returns:
        The groups as they stand, sorted by name.

    Raises:
        UserError: A hook's keyword matches nothing.

    Examples:
        >>> optimizer = chainer.optimizers.SGD(lr=0.1).setup(chainer.links.Linear(4, 2))
        >>> optimizer.add_hook(GroupedWeightDecay(0.01))
        >>> for group in parameter_groups(optimizer):
        ...     print(group.name, list(group.params), group.rate, group.decay)
        default ['/W'] 0.1 0.01
        default (no decay) ['/b'] 0.1 0.0
    """

    def next_rate(group: RateGroup, path: str) -> tuple[str, float] | None:
        is_enabled = group.params[path].update_rule.enabled
        return (group.name, group.rate(optimizer, optimizer.t)) if is_enabled else None

    return groups_by(optimizer, next_rate)


def groups_by(
    optimizer: chainer.Optimizer, named_rate: Callable[[RateGroup, str], tuple[str, float] | None]
) -> list[ParameterGroup]:
    """`named_rate` gives a path's group its name and rate, or None if the parameter is frozen."""
    decays = hooks_of(optimizer, GroupedWeightDecay)
    groups: dict[tuple[str, float], ParameterGroup] = {}
    for group in rate_groups(optimizer):
        for path, param in group.params.items():
            name, rate = (trained := named_rate(group, path)) or ("frozen", 0.0)
            decay = sum(hook.rate_of(param) for hook in decays)
            if not trained:
                decay = 0.0
            elif decays and not decay:
                name += " (no decay)"
            entry = groups.setdefault((name, decay), ParameterGroup(name, {}, rate, decay))
            entry.params[path] = param
    return sorted(groups.values(), key=lambda group: group.name)
