"""What the options change about a model's input and pooling, after its weights are read."""

import dataclasses
from typing import Any

from cvfinetune.models import Model
from cvfinetune.options import Options
from cvfinetune.options._values import InferredSize
from cvfinetune.preprocessing import Preprocessing

_RECIPES = {
    "custom": Preprocessing(224, "crop", 0.875, "bilinear", "BGR", mean=(0, 0, 0), std=(1, 1, 1)),
    "chainercv2": Preprocessing(224, "crop", 1.0, "bilinear"),
}


def apply_options(options: Options, model: Model, *, crop: bool, reduced_decode: bool) -> None:
    stored = model.preprocessing
    recipe = _RECIPES.get(options.prepare_type, stored)
    model.preprocessing = dataclasses.replace(
        recipe.as_bgr() if options.swap_channels else recipe,
        size=side(options.input_size, model, inferred=stored.size),
        framing="crop" if crop else recipe.framing,
        reduced_decode=reduced_decode,
        mirror=stored.mirror or (options.legacy_mirror and not options.swap_channels),
    )
    if options.changed("pooling"):
        model.set_pooling(options.pooling)


def side(size: Any, model: Model, inferred: int) -> int:
    if size == "infer" or isinstance(size, InferredSize):
        return inferred
    return model.input_sizes[1] if size == "infer_big" else size


def centre_values(model: Model) -> None:
    """-1 to 1, as TF-slim trained. 0.12 left this step to a script's own Dataset."""
    model.preprocessing = dataclasses.replace(model.preprocessing, mean=(0.5,) * 3, std=(0.5,) * 3)
