"""The one definition of a run's options. Flags, args.yml and checkpoints all follow from it."""

from cvfinetune.options._definition import Options

__all__ = ["Options"]
