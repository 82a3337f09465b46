"""Hooks for any Chainer optimizer. The order in which they are added makes no difference."""

from cvfinetune.optimizer_hooks._clipping import GradientClipping
from cvfinetune.optimizer_hooks._decay import GroupedWeightDecay, PendingDecay
from cvfinetune.optimizer_hooks._ema import EMA, averaged_weights, float_tensors
from cvfinetune.optimizer_hooks._groups import ParameterGroup, groups_by, parameter_groups
from cvfinetune.optimizer_hooks._optimizer import base_rate, is_trained, named_hooks, rate_name
from cvfinetune.optimizer_hooks._rates import (
    FinetuneLR,
    GroupSchedules,
    LayerDecay,
    RateGroup,
    rate_groups,
    set_rates,
)

__all__ = [
    "EMA",
    "FinetuneLR",
    "GradientClipping",
    "GroupSchedules",
    "GroupedWeightDecay",
    "LayerDecay",
    "ParameterGroup",
    "parameter_groups",
]
