"""Models that are given by a hub id or a folder, and so are described by a config.json.

An architecture is plain data that is stored with the weights: a registered name, or the shape of
a vision transformer.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cvfinetune.errors import UserError
from cvfinetune.models import _resnet_layout, _vit_layouts
from cvfinetune.models._base import Arrays, Model
from cvfinetune.models._config import reading, timm_arguments
from cvfinetune.models._vit import VisionTransformer
from cvfinetune.preprocessing import Preprocessing

Architecture = dict[str, Any]


def read_architecture(path: Path, source: str, classes: Mapping[str, type[Model]]) -> Architecture:
    timm_names = {  # a hub id of timm's is timm/<architecture>.<training>
        cls.hub_id.removeprefix("timm/").partition(".")[0]: name
        for name, cls in reversed(list(classes.items()))
        if cls.hub_id and cls.hub_id.startswith("timm/")
    }
    with reading(path) as config:
        kind = config.get("model_type") or config["architecture"]
        try:
            if shape := _vit_layouts.shape_in(config):
                return {"transformer": shape}
            if kind == "resnet":
                kind = _resnet_layout.timm_name(config)
            if arguments := timm_arguments(config):
                raise NotImplementedError(f"the model_args {arguments}")
            if kind in timm_names:
                return {"registered": timm_names[kind]}
        except NotImplementedError as error:
            kind = f"{kind} with {error}"
    raise UserError(
        f"{source} is a {kind}, which is not supported. The architectures are transformers' vit, "
        f"dinov2 and resnet, and timm's plain vit and {', '.join(sorted(timm_names))}."
    )


def published_class(
    architecture: Architecture,
    classes: Mapping[str, type[Model]],
    repository: str | None,
    preprocessing: Preprocessing,
) -> type[Model]:
    name = architecture.get("registered")
    base: Any = VisionTransformer if name is None else classes[name]
    return _subclass(base, json.dumps(architecture), repository, preprocessing)


@functools.cache
def _subclass(base: Any, text: str, repository: str | None, preprocessing: Preprocessing) -> Any:
    architecture = json.loads(text)

    class Published(base):
        hub_id = repository
        input_sizes = (preprocessing.size, max(preprocessing.size, base.input_sizes[1]))

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **architecture.get("transformer", {}) | kwargs)
            self.preprocessing = preprocessing

        def adapt_to(self, arrays: Arrays) -> Arrays:
            return super().adapt_to(_resnet_layout.with_timm_keys(arrays))

        def description(self) -> dict[str, Any]:
            shape = {"transformer": self.shape} if "transformer" in architecture else {}
            return super().description() | {"architecture": architecture | shape}

        def __reduce_ex__(self, protocol: Any) -> Any:
            # Pickle cannot find a class that was made at run time by its name.
            return _blank, (base, text, repository, preprocessing), self.__dict__

    Published.__name__ = Published.__qualname__ = base.__name__
    return Published


def _blank(*recipe: Any) -> Model:
    return object.__new__(_subclass(*recipe))
