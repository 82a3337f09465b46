"""Backbones as named stages, the classifier around them, and their weight files."""

from cvfinetune.models._base import Model, Stage
from cvfinetune.models._classifier import Classifier
from cvfinetune.models._loss import CrossEntropy
from cvfinetune.models._registry import ModelFactory
from cvfinetune.models._resnet import ResNet18, ResNet34, ResNet50, ResNet101, ResNet152

__all__ = [
    "Classifier",
    "CrossEntropy",
    "Model",
    "ModelFactory",
    "ResNet18",
    "ResNet34",
    "ResNet50",
    "ResNet101",
    "ResNet152",
    "Stage",
]
