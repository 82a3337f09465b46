"""What is known of one option besides its name, and its form for argparse."""

import argparse
import copy
import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import Any

from cvfinetune.options._values import OneOf, Reader, switch

GIVEN_DEFAULTS = "given_defaults"  # in a parser's result and in args.yml, where there are any


class Effect(enum.Enum):
    """What an option bears on. It decides what resuming does when its value has changed."""

    RESULT = enum.auto()  # must equal the saved value
    START = enum.auto()  # likewise, but may be left out
    SOURCE = enum.auto()  # may be left out, and may differ, since its content is compared
    NONE = enum.auto()  # may differ
    INVOCATION = enum.auto()  # may differ, and is not stored


@dataclasses.dataclass(frozen=True)
class Flag:
    group: str
    default: Any
    read: Reader
    help: str
    effect: Effect = Effect.RESULT
    short: str | None = None
    metavar: str | tuple[str, ...] | None = None
    positional: bool = False
    required: bool = False
    many: str | int | None = None  # argparse's nargs, for lists
    repeats: bool = False  # given several times, it is a list
    bare: Any = None  # the value of the flag without one

    @property
    def is_switch(self) -> bool:
        return self.read is switch

    def value_of(self, given: Any) -> Any:
        """The checked value for a flag's text or a config's value. Raises ValueError."""
        if isinstance(given, bool) and self.bare is not None:
            return self.bare if given else None
        if self.repeats and isinstance(given, list | tuple):
            values = list(map(self.read, given))
            return values if len(values) > 1 else next(iter(values), None)
        if not self.many:
            return self.read(given)
        if isinstance(given, Mapping):
            given = [f"{key}={value}" for key, value in given.items()]
        items = [self.read(i) for i in (given if isinstance(given, list | tuple) else [given])]
        return [part for item in items for part in (item if isinstance(item, list) else [item])]

    def argument(self, name: str) -> tuple[list[str], dict[str, Any]]:
        """What argparse's `add_argument` takes."""
        default = copy.copy(self.default)
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        has_default = not (self.is_switch or shown in (None, "") or "default:" in self.help)
        details = {"default": default, "help": self.help + f" (default: {shown})" * has_default}
        if self.positional:
            return [name], details
        names = [f"--{name}", *filter(None, [self.short])]
        if self.is_switch:
            return names, details | {"action": "store_true"}
        if self.bare is not None:
            details |= {"nargs": "?", "const": self.bare}
        elif self.many:
            details["nargs"] = self.many
        choices = "{" + ",".join(self.read.choices) + "}" if isinstance(self.read, OneOf) else None
        details["metavar"] = self.metavar or choices or name.split("_")[-1].upper()
        store = functools.partial(_Store, self)
        return names, details | {"type": self._typed, "action": store, "required": self.required}

    def _typed(self, text: str) -> Any:
        try:
            return text if text == self.bare else self.read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None


class _Store(argparse.Action):
    """Notes a flag that is typed with its default value, which the value alone would not tell."""

    def __init__(self, flag: Flag, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._flag, self._typed_into = flag, None

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if self._flag.repeats and self._typed_into is namespace:  # a config's value gives way
            before = getattr(namespace, self.dest)
            values = [*(before if isinstance(before, list) else [before]), values]
        self._typed_into = namespace
        setattr(namespace, self.dest, values)
        if values == self._flag.default:
            setattr(namespace, GIVEN_DEFAULTS, [*getattr(namespace, GIVEN_DEFAULTS, ()), self.dest])


@dataclasses.dataclass(frozen=True)
class Group:
    """Makes the dataclass fields of one section of `--help`."""

    title: str
    effect: Effect = Effect.RESULT

    def __call__(self, default: Any, read: Reader, help: str, **details: Any) -> Any:
        flag = Flag(self.title, default, read, help, **{"effect": self.effect, **details})
        metadata = {"flag": flag}
        if isinstance(default, list):
            return dataclasses.field(default_factory=default.copy, metadata=metadata)
        return dataclasses.field(default=default, metadata=metadata)

    def like(self, flag: Flag, **changes: Any) -> Any:
        """Another command's flag, with this group's effect."""
        kept = {k: v for k, v in vars(flag).items() if k not in ("group", "effect", "required")}
        return self(**kept | changes)

    def switch(self, help: str, **details: Any) -> Any:
        return self(False, switch, help, **details)
