"""Models by name."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from cvfinetune.errors import UserError, nearest
from cvfinetune.models._base import Model
from cvfinetune.models._chainercv2 import CHAINERCV2_MODELS
from cvfinetune.models._config import description_beside
from cvfinetune.models._hub import download_weights, fetch_configs, is_hub_id
from cvfinetune.models._inception import InceptionV3, InceptionV3HD
from cvfinetune.models._published import published_class, read_architecture
from cvfinetune.models._resnet import RESNETS
from cvfinetune.models._vgg import VGG16, VGG19
from cvfinetune.models._weights import Weights
from cvfinetune.preprocessing import Preprocessing


class ModelFactory:
    """The registry that `--model_type` reads."""

    _classes: ClassVar[dict[str, type[Model]]] = {
        f"cvmodelz.{cls.__name__}": cls
        for cls in (*RESNETS, InceptionV3, InceptionV3HD, VGG16, VGG19)
    } | CHAINERCV2_MODELS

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
        """The class of a registered name, of a local folder with a config.json, or of a hub id."""
        if model_type in cls._classes:
            return cls._classes[model_type]
        folder = Path(model_type).expanduser()
        if (folder / "config.json").is_file():
            repository = str(folder.absolute())
        elif folder.is_dir():
            raise UserError(f"The folder {folder} (--model_type) has no config.json.")
        elif is_hub_id(model_type):
            repository = model_type
        else:
            hint = nearest(model_type, cls._classes)
            raise UserError(
                f"There is no model {model_type!r} (--model_type). {hint} It may also be a folder "
                "or a hub id, such as facebook/dinov2-small."
            )
        config = fetch_configs(repository)
        architecture = read_architecture(config, repository, cls._classes)
        preprocessing = Preprocessing(**description_beside(config).get("preprocessing", {}))
        return published_class(architecture, cls._classes, repository, preprocessing)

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
        """Build a model: random, from a file, or with "auto" from its pretrained weights.

        The head is the weights' own, unless `n_classes` asks for another number of rows.
        """
        if n_classes is not None:
            kwargs["n_classes"] = n_classes
        model = cls.get_class(model_type)(**kwargs)
        model.model_type = model_type
        if pretrained_model is not None:
            from_hub = pretrained_model == "auto"
            weights = download_weights(model) if from_hub else Weights.read(pretrained_model)
            _fill(model, weights)
            if n_classes not in (None, model.n_classes):
                model.reinitialize_clf(n_classes or 0)
        if input_size is not None:
            model.preprocessing = dataclasses.replace(model.preprocessing, size=input_size)
        return model

    @classmethod
    def _from_weights(cls, weights: Weights, model_type: str | None = None) -> Model:
        """The model that the weights describe. A stored architecture needs no hub and no folder."""
        architecture = None if model_type else weights.description.get("architecture")
        name = model_type or weights.description.get("model_type")
        if not name and "has_head" in weights.description:  # they came with a config.json
            name = str(Path(weights.source).parent)
        if not name:
            raise UserError(f"{weights.source} does not name its model. Give --model_type.")
        if architecture:
            model_cls = published_class(architecture, cls._classes, None, Preprocessing())
        elif name in cls._classes or name != weights.description.get("model_type"):
            model_cls = cls.get_class(name)
        else:
            raise UserError(
                f"{weights.source} holds a {name}, which is not registered. From Python, call "
                "ModelFactory.register before cvfinetune.load or cvfinetune.cli.main."
            )
        head = {"n_classes": len(weights.description.get("class_names") or range(1000))}
        model = model_cls(**head)
        model.model_type = name
        _fill(model, weights)
        return model


def _fill(model: Model, weights: Weights) -> None:
    weights.load_into(model, keep_head=weights.description.get("has_head", True))
