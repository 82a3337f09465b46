"""The trainer, its evaluator, and resuming."""

from cvfinetune.training._checkpoint import resume
from cvfinetune.training._evaluator import Evaluator
from cvfinetune.training.trainer import Trainer

__all__ = ["Evaluator", "Trainer", "resume"]
