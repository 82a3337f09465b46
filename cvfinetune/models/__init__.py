"""Backbones as named stages, the classifier around them, and their weight files."""

from cvfinetune.models._base import Model, Stage
from cvfinetune.models._classifier import Classifier
from cvfinetune.models._inception import InceptionV3, InceptionV3HD
from cvfinetune.models._loss import CrossEntropy
from cvfinetune.models._registry import ModelFactory
from cvfinetune.models._resnet import (
    ResNet18,
    ResNet34,
    ResNet35,
    ResNet35HD,
    ResNet50,
    ResNet50HD,
    ResNet101,
    ResNet152,
)
from cvfinetune.models._vgg import VGG16, VGG19

__all__ = [
    "VGG16",
    "VGG19",
    "Classifier",
    "CrossEntropy",
    "InceptionV3",
    "InceptionV3HD",
    "Model",
    "ModelFactory",
    "ResNet18",
    "ResNet34",
    "ResNet35",
    "ResNet35HD",
    "ResNet50",
    "ResNet50HD",
    "ResNet101",
    "ResNet152",
    "Stage",
]
