"""The registry. A family's file enters its classes here."""

from typing import Any, NamedTuple

from cvfinetune.errors import UserError
from cvfinetune.models._base import Model

NAMED: dict[str, type[Model]] = {}  # each is one architecture, which --model_type names
CONFIGURED: dict[str, type[Model]] = {}  # each takes its shape from a config.json


class Suggestion(NamedTuple):
    """A family's model to start from. Its size is the backbone's, in millions of parameters."""

    family: str
    hub_id: str
    millions: int
    licence: str


SUGGESTIONS: list[Suggestion] = []


def suggest(*suggestions: Suggestion) -> None:
    SUGGESTIONS.extend(suggestions)


def register(name: str, cls: type[Model], among: dict[str, type[Model]] = NAMED) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Model)):
        raise UserError(f"{cls!r} is not a subclass of cvfinetune.models.Model.")
    if registered().get(name, cls) is not cls:
        raise UserError(f"There is already a model named {name!r}.")
    among[name] = cls


def register_by_class_name(*classes: type[Model]) -> None:
    for cls in classes:
        register(f"cvmodelz.{cls.__name__}", cls)


def registered() -> dict[str, type[Model]]:
    return CONFIGURED | NAMED


def config_types() -> dict[str, dict[str, Any]]:
    return {kind: v for cls in registered().values() for kind, v in cls.config_types.items()}
