"""The trainer that the options describe."""

from cvfinetune.training.trainer._trainer import Trainer

__all__ = ["Trainer"]
