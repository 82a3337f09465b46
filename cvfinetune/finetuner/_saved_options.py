"""Options as a run stores them, and what resuming does when the given ones differ."""

import logging
import os
from pathlib import Path
from typing import Any

from cvfinetune._storage import Archive
from cvfinetune.errors import UserError
from cvfinetune.options import Options
from cvfinetune.options._definition import FLAGS, default_of
from cvfinetune.options._flag import Effect
from cvfinetune.options._own import own_flags, without_own
from cvfinetune.options._values import InferredSize

_logger = logging.getLogger(__name__)
_PATHS = ("data", "load", "weights")
_SIZES = ("input_size", "part_input_size")
_BUILT_IN = ("model_type", "optimizer")  # the saved arrays fit no other


def stored_form(opts: Any) -> dict[str, Any]:
    """Plain values, a script's own flags included, that serve as a config from any folder."""
    passing = {"config", *(name for name in FLAGS if FLAGS[name].effect is Effect.INVOCATION)}
    passing -= own_flags(vars(opts))
    values = {name: _plain(value) for name, value in vars(opts).items() if name not in passing}
    values |= {name: os.path.abspath(values[name]) for name in _PATHS if values.get(name)}
    if parts := Options.of(opts).part_paths:
        values["load_parts"] = [f"{k}={os.path.abspath(path)}" for k, path in parts.items()]
    return values


def reconcile(options: Options, checkpoint: Archive, source: Path) -> dict[str, Any]:
    """The options to take from the checkpoint. A difference needs --resume_options."""
    if not checkpoint.meta["run"]:
        raise UserError(
            f"{source} is from a plain Chainer trainer. Resume it there, with "
            "cvfinetune.training.resume, or start from its weights with --load."
        )
    given, saved = stored_form(options), without_own(checkpoint.meta["run"]["options"])
    taken, differing = {}, {}
    for name, flag in FLAGS.items():
        then = saved.get(name, default_of(name))  # an option that is newer than the checkpoint
        is_open = flag.effect is Effect.START and not options.changed(name)
        if is_open or (name in _SIZES and _is_inferred(getattr(options, name))):
            taken[name] = then
        elif flag.effect in (Effect.RESULT, Effect.START) and not _agree(name, given[name], then):
            differing[name] = then
    if not differing:
        return taken

    lines = "".join(f"\n  --{n}: saved {then}, given {given[n]}" for n, then in differing.items())
    if options.resume_options is None:
        raise UserError(
            f"The options differ from those saved in {source}:{lines}\n"
            "Say which side wins, with --resume_options saved or --resume_options given."
        )
    if options.resume_options == "given" and (fixed := differing.keys() & _BUILT_IN):
        raise UserError(f"--{min(fixed)} cannot change in a run. Start a new one with --load.")
    _logger.warning("The %s options win:%s", options.resume_options, lines)
    return taken | differing if options.resume_options == "saved" else taken


def check_same_data(options: Options, checkpoint: Archive, data: dict[str, Any]) -> None:
    saved = checkpoint.meta["run"]["data"]
    if saved == data:
        return
    then, now = (
        f"{d['train']:,} + {d['val']:,} images ({d['fingerprint']})" for d in (saved, data)
    )
    difference = f"The data's files, labels or split have changed: saved {then}, now {now}."
    if options.resume_options != "given":
        raise UserError(f"{difference} To go on with this data, use --resume_options given.")
    _logger.warning(difference)


def _is_inferred(size: Any) -> bool:
    return isinstance(size, str | InferredSize)


def _agree(name: str, given: Any, saved: Any) -> bool:
    if name in (*_PATHS, "load_parts"):  # the folders above them may have moved
        given, saved = ([Path(p).name for p in _listed(value)] for value in (given, saved))
    return given == saved


def _listed(value: Any) -> list[str]:
    return value if isinstance(value, list) else [value or ""]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    kind = next((kind for kind in (bool, int, float) if isinstance(value, kind)), str)
    return None if value is None else kind(value)
