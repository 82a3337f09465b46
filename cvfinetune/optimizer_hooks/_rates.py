"""The one place that works out a parameter's rate.

It is (its group's schedule, or else the optimizer's value) x keyword factor x layer factor.
Each hook only states its share; whichever runs last combines them all.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import chainer

from cvfinetune.errors import UserError
from cvfinetune.kernels import is_adapter
from cvfinetune.models import first_matches, models_in
from cvfinetune.optimizer_hooks._optimizer import base_rate, checked_amount, hooks_of, rate_name


@dataclass(frozen=True)
class Share:
    """What one hook has to say about one parameter."""

    label: str = ""
    factor: float = 1.0
    schedule: Callable[[int], float] | None = None


@dataclass
class RateGroup:
    name: str
    factor: float
    schedule: Callable[[int], float] | None
    params: dict[str, chainer.Parameter]

    def rate(self, optimizer: chainer.Optimizer, step: int) -> float:
        return float(self.schedule(step) if self.schedule else base_rate(optimizer)) * self.factor


class _RateHook:
    timing = "pre"
    call_for_each_param = False
    _known: tuple[object, list[RateGroup]] = (None, [])

    def shares(self, link: chainer.Link) -> Mapping[str, Share]:
        """By path."""
        raise NotImplementedError

    def __call__(self, optimizer: chainer.Optimizer) -> None:
        if self is hooks_of(optimizer, _RateHook)[-1]:
            set_rates(optimizer, rate_groups(optimizer))


class FinetuneLR(_RateHook):
    """Multiplies the rate of each parameter whose path contains a keyword. The first match wins.

    Args:
        finetune_keywords: Parts of paths, or the roles `backbone` and `head`. A mapping gives each
            keyword a factor of its own.
        finetune_factor: The factor of keywords that have none of their own.
        default: The factor of all other parameters.

    Examples:
        >>> from cvfinetune.models import ResNet18
        >>> from cvfinetune.optimizer_hooks import parameter_groups
        >>> optimizer = chainer.optimizers.SGD(lr=1.0).setup(ResNet18(n_classes=3))
        >>> optimizer.add_hook(FinetuneLR({"res5": 0.3, "backbone": 0.1}))
        >>> {group.name: group.rate for group in parameter_groups(optimizer)}
        {'backbone': 0.1, 'default': 1.0, 'res5': 0.3}
    """

    name = "FinetuneLR"

    def __init__(
        self,
        finetune_keywords: str | Iterable[str] | Mapping[str, float],
        finetune_factor: float = 0.1,
        default: float = 1.0,
    ) -> None:
        if isinstance(finetune_keywords, str):
            finetune_keywords = [finetune_keywords]
        if not isinstance(finetune_keywords, Mapping):
            finetune_keywords = dict.fromkeys(finetune_keywords, finetune_factor)
        self._default = checked_amount("The default factor", default)
        self._factors = {
            keyword: checked_amount(f"The factor of {keyword!r}", factor)
            for keyword, factor in finetune_keywords.items()
        }

    def shares(self, link: chainer.Link) -> Mapping[str, Share]:
        by_keyword = {
            keyword: Share("+".join(k for k, f in self._factors.items() if f == factor), factor)
            for keyword, factor in self._factors.items()
        }
        rest = {path: Share(factor=self._default) for path, _ in link.namedparams()}
        return rest | {path: by_keyword[k] for path, k in first_matches(link, by_keyword).items()}


class LayerDecay(_RateHook):
    """Gives each stage of a model `factor` times the rate of the stage above it.

    Only stages that have parameters count, and the head keeps the optimizer's rate. The optimizer's
    target must be, or hold, a `cvfinetune.models.Model`.

    Args:
        factor: From 0 to 1.

    Examples:
        >>> from cvfinetune.models import ResNet18
        >>> from cvfinetune.optimizer_hooks import parameter_groups
        >>> optimizer = chainer.optimizers.SGD(lr=1.0).setup(ResNet18(n_classes=3))
        >>> optimizer.add_hook(LayerDecay(0.5))
        >>> rates = {group.name: group.rate for group in parameter_groups(optimizer)}
        >>> rates["fc6"], rates["res5"], rates["res4"]
        (1.0, 0.5, 0.25)
    """

    name = "LayerDecay"

    def __init__(self, factor: float) -> None:
        self._factor = checked_amount("The layer decay", factor, most=1)

    def shares(self, link: chainer.Link) -> Mapping[str, Share]:
        if not (models := models_in(link)):
            raise UserError("LayerDecay needs stages, which only a cvfinetune.models.Model has.")
        shares: dict[str, Share] = {}
        for root, model in models:
            stages = [stage for stage in model.stages() if stage.links]
            for depth, stage in enumerate(reversed(stages)):
                inside = tuple(f"{root}{name}/" for name in stage.links)
                paths = (path for path, _ in link.namedparams() if f"{path}/".startswith(inside))
                shares |= dict.fromkeys(paths, Share(stage.name, self._factor**depth))
        return shares


class GroupSchedules(_RateHook):
    """Gives the parameters that match a keyword its schedule in place of the optimizer's rate.

    Args:
        schedules: A function of the step for each keyword. The first match wins.

    Examples:
        >>> from cvfinetune.models import ResNet18
        >>> from cvfinetune.optimizer_hooks import parameter_groups
        >>> optimizer = chainer.optimizers.SGD(lr=1.0).setup(ResNet18(n_classes=3))
        >>> optimizer.add_hook(GroupSchedules({"backbone": lambda t: min(t / 100, 0.1)}))
        >>> {group.name: group.rate for group in parameter_groups(optimizer)}
        {'backbone': 0.0, 'default': 1.0}
    """

    name = "GroupSchedules"

    def __init__(self, schedules: Mapping[str, Callable[[int], float]]) -> None:
        for keyword, schedule in schedules.items():
            if not callable(schedule):
                raise UserError(f"The schedule of {keyword!r} is no function: {schedule!r}.")
        self._shares = {k: Share(k, schedule=schedule) for k, schedule in schedules.items()}

    def shares(self, link: chainer.Link) -> Mapping[str, Share]:
        return {path: self._shares[k] for path, k in first_matches(link, self._shares).items()}


def rate_groups(optimizer: chainer.Optimizer) -> list[RateGroup]:
    """The parameters, divided as the optimizer's rate hooks divide them."""
    hooks = hooks_of(optimizer, _RateHook)
    if not hooks:
        return _divide(optimizer.target, [])
    key = (hooks, [id(param) for param in optimizer.target.params()])
    if hooks[-1]._known[0] != key:
        hooks[-1]._known = key, _divide(optimizer.target, hooks)
    return hooks[-1]._known[1]


def set_rates(optimizer: chainer.Optimizer, groups: list[RateGroup]) -> None:
    """Gives each parameter's rule its rate for the next update."""
    name = rate_name(optimizer)
    for group in groups:
        rate = group.rate(optimizer, optimizer.t)
        for param in group.params.values():
            setattr(param.update_rule.hyperparam, name, rate)


def _divide(link: chainer.Link, hooks: list[_RateHook]) -> list[RateGroup]:
    # Sorted, so that not even the rounding of a product depends on the order of the hooks.
    opinions = [hook.shares(link) for hook in sorted(hooks, key=lambda h: type(h).__name__)]
    groups: dict[str, RateGroup] = {}
    for path, param in link.namedparams():
        shares = [opinion[path] for opinion in opinions if path in opinion]
        shares = [Share("lora")] * is_adapter(path) + shares
        scheduled = [share for share in shares if share.schedule]
        if len(scheduled) > 1:
            labels = " and ".join(repr(share.label) for share in scheduled)
            raise UserError(f"Two schedules, those of {labels}, both set the rate of {path[1:]}.")
        name = "/".join(dict.fromkeys(s.label for s in shares if s.label)) or "default"
        factor = math.prod(share.factor for share in shares)
        schedule = scheduled[0].schedule if scheduled else None
        while name in groups and (groups[name].factor, groups[name].schedule) != (factor, schedule):
            name += "'"
        groups.setdefault(name, RateGroup(name, factor, schedule, {})).params[path] = param
    return list(groups.values())
