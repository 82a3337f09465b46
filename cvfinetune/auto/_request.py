"""What a user asks of `fit`."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, Self

from cvfinetune.errors import UserError
from cvfinetune.options import Options
from cvfinetune.options import _values as v

BACKBONE = "facebook/dinov2-small"

_READERS: dict[str, v.Reader] = {
    "test": v.path,
    "weights": v.path,
    "minutes": v.POSITIVE,
    "framing": v.OneOf(("crop", "pad", "squash")),
    **dict.fromkeys(("group", "path_column", "label_column"), v.text),
}
_MAY_CHANGE = ("photos", "weights", "test")  # the first two are compared by their content


@dataclass(frozen=True)
class Request:
    """All that bears on the result. None leaves the choice to the recipe."""

    photos: str
    test: str | None
    group: str | None
    path_column: str | None
    label_column: str | None
    skip_bad_images: bool | None
    val_fraction: float | None
    minutes: float | None
    model_type: str | None
    weights: str | None
    input_size: int | str | None
    framing: str | None
    only_head: bool | None
    precision: str | None
    seed: int | None

    def __post_init__(self) -> None:
        for name, read in {"photos": v.path, **_READERS}.items():
            try:
                if (value := getattr(self, name)) is not None:
                    value = os.path.abspath(read(value)) if read is v.path else read(value)
                    object.__setattr__(self, name, value)
            except ValueError as error:
                raise UserError(f"--{name}: {error}".replace("--photos", "photos")) from None
        checked = self.options()
        for name in ("val_fraction", "model_type", "input_size", "seed"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, getattr(checked, name))

    def options(self, **more: Any) -> Options:
        """Those that `train` has too. The seed is 0 unless given, so that a split repeats."""
        names = ("skip_bad_images", "val_fraction", "weights", "input_size", "only_head")
        given = {name: getattr(self, name) for name in (*names, "precision")}
        given |= {"model_type": self.model_type or BACKBONE, "seed": self.seed or 0}
        return Options(data=self.photos, dataset="photos", **given | more)

    def continuing(self, saved: dict[str, Any]) -> Self:
        """For resuming: what is not given is as it was, and what is given must be."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        then = dataclasses.replace(self, **saved)
        as_used = vars(then) | {"model_type": then.options().model_type, "seed": then.seed or 0}
        differing = "".join(
            f"\n  --{name}: saved {as_used[name]}, given {value}"
            for name, value in given.items()
            if name not in _MAY_CHANGE and value != as_used[name]
        )
        if differing:
            raise UserError(
                f"The options differ from those of the run:{differing}\nLeave them out to go on, "
                "or start afresh with --overwrite, which still finds the features in the cache."
            )
        return dataclasses.replace(then, **given)
