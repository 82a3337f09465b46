"""The core's models, under their old names."""

from cvfinetune.models import (
    VGG16,
    VGG19,
    InceptionV3,
    InceptionV3HD,
    ModelFactory,
    ResNet18,
    ResNet34,
    ResNet35,
    ResNet35HD,
    ResNet50,
    ResNet50HD,
    ResNet101,
    ResNet152,
)
from cvfinetune.models import Model as BaseModel

__all__ = [
    "VGG16",
    "VGG19",
    "BaseModel",
    "InceptionV3",
    "InceptionV3HD",
    "ModelFactory",
    "ResNet18",
    "ResNet34",
    "ResNet35",
    "ResNet35HD",
    "ResNet50",
    "ResNet50HD",
    "ResNet101",
    "ResNet152",
]
