"""Options as a run stores them, and how they compare with those of a command that resumes it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from cvfinetune.options._checked import Checked, flags_of
from cvfinetune.options._definition import FLAGS, Options
from cvfinetune.options._flag import GIVEN_DEFAULTS, Effect
from cvfinetune.options._own import own_flags
from cvfinetune.options._values import INFERRED, InferredSize, size

_PATHS = ("data", "load", "weights", "validate_on", "images")


class Comparison(NamedTuple):
    """Saved values: of options that the command leaves open, and of those that it contradicts."""

    taken: dict[str, Any]
    differing: dict[str, Any]
    lines: str


def compare(options: Checked, saved: dict[str, Any]) -> Comparison:
    taken, differing, lines = {}, {}, ""
    for name, flag in flags_of(options).items():
        now = getattr(options, name)
        then = flag.default if saved.get(name) is None else saved[name]  # the option may be newer
        is_open = flag.effect in (Effect.START, Effect.SOURCE) and not options.given(name)
        is_size = flag.read is size and flag.effect is Effect.RESULT
        if is_open or (is_size and (now in INFERRED or isinstance(now, InferredSize))):
            taken[name] = then
        elif flag.effect in (Effect.RESULT, Effect.START) and not _agree(name, _plain(now), then):
            differing[name] = then
            lines += f"\n  --{name}: saved {then}, given {now}"
    return Comparison(taken, differing, lines)


def stored_form(opts: Any, options: Options) -> dict[str, Any]:
    """Plain values, a script's own flags included, that serve as a config from any folder."""
    passing = {"config", *(name for name in FLAGS if FLAGS[name].effect is Effect.INVOCATION)}
    passing = passing - own_flags(vars(opts)) | {GIVEN_DEFAULTS}
    values = {name: _plain(value) for name, value in vars(opts).items() if name not in passing}
    values |= {name: os.path.abspath(values[name]) for name in _PATHS if values.get(name)}
    if parts := options.part_paths:
        values["load_parts"] = [f"{k}={os.path.abspath(path)}" for k, path in parts.items()]
    return values | ({GIVEN_DEFAULTS: options.given_defaults} if options.given_defaults else {})


def _agree(name: str, given: Any, saved: Any) -> bool:
    if name in (*_PATHS, "load_parts"):  # the folders above them may have moved
        given, saved = (list(map(_last_name, _listed(value))) for value in (given, saved))
    return given == saved


def _last_name(path: str) -> str:
    return path and Path(os.path.abspath(path.rpartition("=")[2])).name


def _listed(value: Any) -> list[str]:
    return value if isinstance(value, list) else [value or ""]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    kind = next((kind for kind in (bool, int, float) if isinstance(value, kind)), str)
    return None if value is None else kind(value)
