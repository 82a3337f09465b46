"""Schedules: immutable functions of the step.

`schedule(t)` is the value for the update that follows `t` finished ones, so the first uses t = 0.
"""

from cvfinetune.schedules._base import Schedule
from cvfinetune.schedules._blocks import Constant, Sequence, Shifted, Sin, Step
from cvfinetune.schedules._recipes import Annealing, CosineRestarts, OneCycle, TriStage
from cvfinetune.schedules._registry import create, register, registered

__all__ = [
    "Annealing",
    "Constant",
    "CosineRestarts",
    "OneCycle",
    "Schedule",
    "Sequence",
    "Shifted",
    "Sin",
    "Step",
    "TriStage",
    "create",
    "register",
    "registered",
]
