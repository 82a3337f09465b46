"""Extensions for any `chainer.training.Trainer`."""

from cvfinetune.training.extensions._early_stopping import EarlyStopping
from cvfinetune.training.extensions._freeze import Freeze
from cvfinetune.training.extensions._rate_report import RateReport
from cvfinetune.training.extensions._scheduler import (
    AnnealingShift,
    GroupedAnnealingShift,
    Scheduler,
    TriStageShift,
)
from cvfinetune.training.extensions._snapshot import EXIT_INTERRUPTED, IntervalSnapshot
from cvfinetune.training.extensions._trackers import TensorBoardReport

__all__ = [
    "EXIT_INTERRUPTED",
    "AnnealingShift",
    "EarlyStopping",
    "Freeze",
    "GroupedAnnealingShift",
    "IntervalSnapshot",
    "RateReport",
    "Scheduler",
    "TensorBoardReport",
    "TriStageShift",
]
