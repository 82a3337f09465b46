"""Models by name."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from cvfinetune.errors import UserError, nearest
from cvfinetune.models._base import Model
from cvfinetune.models._hub import download_weights
from cvfinetune.models._resnet import ResNet18, ResNet34, ResNet50, ResNet101, ResNet152
from cvfinetune.models._weights import Weights


class ModelFactory:
    """The registry that `--model_type` reads."""

    _classes: ClassVar[dict[str, type[Model]]] = {
        f"cvmodelz.{cls.__name__}": cls
        for cls in (ResNet18, ResNet34, ResNet50, ResNet101, ResNet152)
    }

    @classmethod
    def register(cls, model_type: str, model_cls: type[Model]) -> None:
        if not (isinstance(model_cls, type) and issubclass(model_cls, Model)):
            raise UserError(f"{model_cls!r} is not a subclass of cvfinetune.models.Model.")
        if cls._classes.setdefault(model_type, model_cls) is not model_cls:
            raise UserError(f"There is already a model named {model_type!r}.")

    @classmethod
    def get_models(cls, keys: Iterable[str] | None = None) -> list[str]:
        """The known names, or those whose part before the dot is among `keys`."""
        return [name for name in cls._classes if keys is None or name.split(".")[0] in keys]

    @classmethod
    def get_class(cls, model_type: str) -> type[Model]:
        if model_type not in cls._classes:
            hint = nearest(model_type, cls._classes)
            raise UserError(f"There is no model {model_type!r} (--model_type). {hint}")
        return cls._classes[model_type]

    @classmethod
    def new(
        cls,
        model_type: str,
        *,
        pretrained_model: str | Path | None = None,
        n_classes: int | None = None,
        input_size: int | None = None,
        **kwargs: Any,
    ) -> Model:
        """Build a model: random, from a file, or with "auto" from its ImageNet weights on the hub.

        The head is the weights' own, unless `n_classes` asks for another number of rows.
        """
        if n_classes is not None:
            kwargs["n_classes"] = n_classes
        model = cls.get_class(model_type)(**kwargs)
        model.model_type = model_type
        if pretrained_model is not None:
            from_hub = pretrained_model == "auto"
            weights = download_weights(model) if from_hub else Weights.read(pretrained_model)
            weights.load_into(model, keep_head=True)
            if n_classes not in (None, model.n_classes):
                model.reinitialize_clf(n_classes or 0)
        if input_size is not None:
            model.preprocessing = dataclasses.replace(model.preprocessing, size=input_size)
        return model
