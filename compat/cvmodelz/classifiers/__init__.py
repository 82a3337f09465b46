"""Classifiers with the methods that programs for 0.12 call and override."""

from cvfinetune.errors import left_out
from cvmodelz.classifiers.base import Classifier
from cvmodelz.classifiers.separate_model_classifier import SeparateModelClassifier

__all__ = ["Classifier", "SeparateModelClassifier"]
__getattr__ = left_out(
    __name__, "MeanModelClassifier", "Use --ema, or cvfinetune.optimizer_hooks.EMA."
)
