"""The names under which scripts for cvfinetune 0.12 find the trainer."""

from cvfinetune.training.trainer._trainer import DEFAULT_INTERVALS, Trainer  # noqa: F401

default_intervals = dict(DEFAULT_INTERVALS)
