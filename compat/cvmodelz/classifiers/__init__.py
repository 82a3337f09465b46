"""Classifiers with the methods that programs for 0.12 call and override."""

from cvmodelz.classifiers.base import Classifier
from cvmodelz.classifiers.separate_model_classifier import SeparateModelClassifier

__all__ = ["Classifier", "SeparateModelClassifier"]
