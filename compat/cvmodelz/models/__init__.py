"""The core's models, under their old names."""

from typing import Any

from cvfinetune import models
from cvfinetune.models import (
    VGG16,
    VGG19,
    InceptionV3,
    InceptionV3HD,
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


class ModelFactory(models.ModelFactory):
    @classmethod
    def new(cls, model_type: str, *, pretrained_model: Any = None, **kwargs: Any) -> BaseModel:
        """As the core's. For chainercv2's models, "auto" stands for that project's weights."""
        if pretrained_model == "auto":
            pretrained_model = cls.get_class(model_type).published_weights() or "auto"
        return super().new(model_type, pretrained_model=pretrained_model, **kwargs)
