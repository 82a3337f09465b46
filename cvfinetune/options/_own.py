"""Flags that a script has defined for itself, in place of ours of the same name."""

from collections.abc import Mapping
from typing import Any

OWN_FLAGS = "own_flags"  # lists their names, in a parser's result and in args.yml


def own_flags(values: Mapping[str, Any]) -> set[str]:
    return set(values.get(OWN_FLAGS) or ())


def without_own(values: Mapping[str, Any]) -> dict[str, Any]:
    own = own_flags(values)
    return {name: value for name, value in values.items() if name not in own}
