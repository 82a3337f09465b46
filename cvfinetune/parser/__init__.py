"""The command line of a fine-tuning script."""

from cvfinetune.errors import left_out
from cvfinetune.parser import base
from cvfinetune.parser._messages import configure_messages
from cvfinetune.parser._parser import FineTuneParser, TrainParser, default_factory

__all__ = ["FineTuneParser", "default_factory"]
__getattr__ = left_out(
    __name__,
    "add_dataset_args add_model_args add_training_args",
    "Make FineTuneParser(add_help=False) a parent of your parser: it has all their flags.",
)
