"""Assembles classifier, data, optimizer and trainer from a data.yml and the options."""

from cvfinetune.finetuner._default import DefaultFinetuner, MPIFinetuner
from cvfinetune.finetuner._factory import FinetunerFactory
from cvfinetune.finetuner._finetuner import Finetuner

__all__ = ["DefaultFinetuner", "Finetuner", "FinetunerFactory", "MPIFinetuner"]
