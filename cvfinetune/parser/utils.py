"""For scripts of cvfinetune 0.12 that evaluate a trained classifier."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from cvfinetune._storage import RunFolder
from cvfinetune.errors import UserError, first_few
from cvfinetune.models import Weights
from cvfinetune.options import FLAGS, GIVEN_DEFAULTS, OWN_FLAGS, own_flags
from cvfinetune.parser._yielding import OLD_FLAGS
from cvfinetune.runs import Run

__all__ = ["populate_args"]

# Where that run started from and where its messages went have no bearing on this one.
_NOT_RESTORED = {
    *("load", "load_path", "load_parts", "weights", "from_scratch", "headless"),
    *("logfile", "loglevel", "debug", OWN_FLAGS, GIVEN_DEFAULTS),
}
_HEAD_BIASES = ("fc/b", "fc8/b", "fc6/b", "wrapped/output/fc/b", "wrapped/output/fc2/b")


def populate_args(
    args: Any,
    ignore: Collection[str] | None = None,
    replace: Mapping[str, Mapping[Any, Any]] | None = None,
    fc_params: Iterable[str] = (),
) -> None:
    """Give `args` the options of the run that `args.load` is from, and `n_classes`.

    `replace` maps an option to {saved value: new value}. `fc_params` may name the head's bias.
    """
    if not args.load:
        raise UserError("--load is required: it names the trained weights.")
    weights = Weights.read(args.load).below(getattr(args, "load_path", ""))
    folder = RunFolder.around(Path(args.load))
    if not folder.arguments.is_file():
        raise UserError(f"There is no {folder.arguments}, which has the options of {args.load}.")
    saved = Run(folder.path).options
    own = own_flags(saved)
    if not folder.versions.exists():  # a run of 0.12, which had none of the newer flags
        own = saved.keys() & FLAGS.keys() - OLD_FLAGS
    for name in saved.keys() - _NOT_RESTORED - set(ignore or ()):
        if name in own:
            setattr(args, OWN_FLAGS, sorted(own_flags(vars(args)) | {name}))
        changes, value = (replace or {}).get(name), saved[name]
        setattr(args, name, changes.get(value, value) if changes else value)

    arrays = weights.model_arrays | weights.arrays
    names = [*fc_params, *_HEAD_BIASES]
    if (bias := next((arrays[name] for name in names if name in arrays), None)) is None:
        raise UserError(f"{args.load} has no head under {first_few(names)}. Name it in fc_params.")
    args.n_classes = len(bias)
