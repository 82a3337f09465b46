"""What the hooks add up to, for people to read."""

from dataclasses import dataclass

import chainer

from cvfinetune.optimizer_hooks._decay import GroupedWeightDecay
from cvfinetune.optimizer_hooks._optimizer import hooks_of
from cvfinetune.optimizer_hooks._rates import rate_groups


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters, by path, that the next update treats alike."""

    name: str
    params: dict[str, chainer.Parameter]
    rate: float
    decay: float


def parameter_groups(optimizer: chainer.Optimizer) -> list[ParameterGroup]:
    """The optimizer's groups as they stand. Raises if a hook's keyword matches nothing."""
    decays = hooks_of(optimizer, GroupedWeightDecay)
    groups: dict[tuple[str, float], ParameterGroup] = {}
    for group in rate_groups(optimizer):
        for path, param in group.params.items():
            name, rate = group.name, group.rate(optimizer, optimizer.t)
            decay = sum(hook.rate_of(param) for hook in decays)
            if not param.update_rule.enabled:
                name, rate, decay = "frozen", 0.0, 0.0
            elif decays and not decay:
                name += " (no decay)"
            entry = groups.setdefault((name, decay), ParameterGroup(name, {}, rate, decay))
            entry.params[path] = param
    return sorted(groups.values(), key=lambda group: group.name)
