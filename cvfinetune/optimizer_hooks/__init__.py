"""Hooks for any Chainer optimizer. The order in which they are added makes no difference."""

from cvfinetune.optimizer_hooks._clipping import GradientClipping
from cvfinetune.optimizer_hooks._decay import GroupedWeightDecay
from cvfinetune.optimizer_hooks._ema import EMA
from cvfinetune.optimizer_hooks._groups import ParameterGroup, parameter_groups
from cvfinetune.optimizer_hooks._rates import FinetuneLR, GroupSchedules, LayerDecay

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
