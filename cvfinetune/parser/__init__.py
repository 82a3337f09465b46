"""The command line of a fine-tuning script."""

from cvfinetune.parser._parser import FineTuneParser, default_factory

__all__ = ["FineTuneParser", "default_factory"]
