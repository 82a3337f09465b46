"""What is known of one option besides its name, type and default."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from cvfinetune.options._values import Reader, switch


class Effect(enum.Enum):
    """What an option bears on. It decides what resuming does when its value has changed."""

    RESULT = enum.auto()  # must equal the saved value
    START = enum.auto()  # likewise, but may be left out
    NONE = enum.auto()  # may differ
    INVOCATION = enum.auto()  # may differ, and is not stored


@dataclasses.dataclass(frozen=True)
class Flag:
    group: str
    read: Reader
    help: str
    effect: Effect = Effect.RESULT
    short: str | None = None
    metavar: str | None = None
    positional: bool = False
    many: str | None = None  # argparse's nargs, for lists
    bare: Any = None  # the value of the flag without one

    @property
    def is_switch(self) -> bool:
        return self.read is switch

    def value_of(self, given: Any) -> Any:
        """The checked value for a flag's text or a config's value. Raises ValueError."""
        if isinstance(given, bool) and self.bare is not None:
            return self.bare if given else None
        if not self.many:
            return self.read(given)
        if isinstance(given, Mapping):
            given = [f"{key}={value}" for key, value in given.items()]
        items = [self.read(i) for i in (given if isinstance(given, list | tuple) else [given])]
        return [part for item in items for part in (item if isinstance(item, list) else [item])]


@dataclasses.dataclass(frozen=True)
class Group:
    """Makes the dataclass fields of one section of `--help`."""

    title: str
    effect: Effect = Effect.RESULT

    def __call__(self, default: Any, read: Reader, help: str, **details: Any) -> Any:
        metadata = {"flag": Flag(self.title, read, help, **{"effect": self.effect, **details})}
        if isinstance(default, list):
            return dataclasses.field(default_factory=default.copy, metadata=metadata)
        return dataclasses.field(default=default, metadata=metadata)

    def switch(self, help: str, **details: Any) -> Any:
        return self(False, switch, help, **details)
