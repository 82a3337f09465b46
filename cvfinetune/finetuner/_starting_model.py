"""The model that a run starts from: its weights, and what the options change of its input."""

import dataclasses
import logging
import os
from typing import Any

import chainer
import numpy as np

from cvfinetune._storage import RunFolder, read_checkpoint, state_of
from cvfinetune.data import DataConfig
from cvfinetune.errors import UserError, first_few
from cvfinetune.models import Model, Weights, download_weights, select
from cvfinetune.options import InferredSize, Options, sides
from cvfinetune.preprocessing import Preprocessing, ValueRange
from cvfinetune.runs import Run

_logger = logging.getLogger(__name__)
_RECIPES = {
    "custom": Preprocessing(224, "crop", 0.875, "bilinear", "BGR", mean=(0, 0, 0), std=(1, 1, 1)),
    "chainercv2": Preprocessing(224, "crop", 1.0, "bilinear"),
}


def set_up(
    target: chainer.Link,
    weights: Weights | None,
    options: Options,
    *,
    keep_head: bool = False,
    strict: bool = False,
    **images: Any,
) -> None:
    """Give a new model, or the classifier around it, its weights and then its preprocessing."""
    if weights:
        weights.load_into(target, keep_head=keep_head, strict=strict or options.load_strict)
    set_input(target, weights, options, keep_head=keep_head, **images)


def set_input(
    target: chainer.Link,
    weights: Weights | None,
    options: Options,
    *,
    keep_head: bool,
    crop: bool = False,
    built_in: bool = True,
    value_range: ValueRange | None = None,
) -> None:
    """`built_in` says that our code reads the images, and not a script's own Dataset.

    `value_range` is what the training photos suggest. A head that is kept keeps its own.
    """
    for name in getattr(target, "model_names", ["model"]):
        model = target if isinstance(target, Model) else getattr(target, name)
        stored = model.preprocessing
        # TF-slim trained on -1 to 1. A script's own Dataset takes that step itself.
        if built_in and weights and weights.is_from_tf_slim:
            stored = dataclasses.replace(stored, mean=(0.5,) * 3, std=(0.5,) * 3)
        recipe = _RECIPES.get(options.prepare_type, stored)
        scale: Any = options.value_range or (stored.value_range if keep_head else value_range)
        model.preprocessing = dataclasses.replace(
            recipe.as_bgr() if options.swap_channels else recipe,
            size=side(options.input_size, model, inferred=stored.size),
            framing="crop" if crop else recipe.framing,
            reduced_decode=built_in,
            mirror=stored.mirror or (options.legacy_mirror and not options.swap_channels),
            value_range=scale,
        )
        if options.given("pooling"):
            model.set_pooling(options.pooling)
        elif not keep_head and (options.plain_head or model.pooling == "pretrained"):
            model.use_plain_head()  # so that it can go back to PyTorch


def side(size: Any, model: Model, inferred: Any) -> Any:
    if size == "infer" or isinstance(size, InferredSize):
        return inferred
    return model.input_sizes[1] if size == "infer_big" else sides(size)


def find_weights(
    options: Options, clf: chainer.Link, config: DataConfig | None = None
) -> Weights | None:
    if options.from_scratch:
        return None
    if options.load_parts:
        return _assemble(options.part_paths, clf)
    weights = _whole(options, config, clf.model).below(options.load_path)
    weights.maybe_mirrored &= not (options.legacy_mirror or options.swap_channels)
    return weights


def _whole(options: Options, config: DataConfig | None, model: Model) -> Weights:
    if path := options.load or options.weights:
        return _to_train_from(path) if RunFolder(path).results() else Weights.read(path)
    named = config.weights_path(options.model_type, options.pretrained_on) if config else None
    if named is not None:
        if named.exists() or options.pretrained_on != "imagenet" or not model.hub_id:
            return Weights.read(named)
        _logger.warning("%s does not exist. Using %s from the hub.", named, model.hub_id)
    return download_weights(model)


def _to_train_from(path: str) -> Weights:
    """A run's last checkpoint, if it has one. `predict` prefers the weights that the run chose."""
    folder, predicting = RunFolder(path), Run(path).weights
    checkpoints = folder.all_checkpoints()
    weights = Weights.of_archive(path, read_checkpoint(path)) if checkpoints else Weights.read(path)
    _logger.info("Starting from %s.", checkpoints[0] if checkpoints else predicting)
    if checkpoints and predicting not in checkpoints:
        chosen = Weights.read(predicting).arrays
        if not all(np.allclose(array, weights.arrays.get(key, 0)) for key, array in chosen.items()):
            _logger.warning(
                "These are the last epoch's weights. predict takes %s, from the best epoch. To "
                "start from that file, name it.",
                predicting,
            )
    return weights


def _of_run(path: str) -> Weights:
    return (
        Weights.read(path)
        if os.path.isdir(path)
        else Weights.of_archive(path, read_checkpoint(path))
    )


def _assemble(paths: dict[str, str], clf: chainer.Link) -> Weights:
    """Class names come with the head, and preprocessing with the first stage."""
    sources = {keyword: _of_run(path) for keyword, path in paths.items()}
    model = clf.model
    first = f"/model/{next(stage for stage in model.stages() if stage.links).links[0]}/"
    head = f"/model/{model.clf_layer_name}/"
    descriptions: list[dict[str, Any]] = []
    for prefix in (first, head):
        owners = (k for k in sources if any(p.startswith(prefix) for p in select(clf, k)))
        source = sources[next(owners, next(iter(sources)))]
        descriptions.append(source.description)
        if prefix == first:  # its variant decides which tensors there are
            model.adapt_to(source.model_arrays)

    owner: dict[str, str] = {}
    for keyword in sources:
        for path in sorted(select(clf, keyword)):
            if owner.setdefault(path[1:], keyword) != keyword:
                raise UserError(
                    f"--load_parts: {owner[path[1:]]!r} and {keyword!r} overlap, in {path[1:]}. "
                    "Name each part once."
                )
    if uncovered := sorted(state_of(clf).keys() - owner.keys()):
        raise UserError(
            f"--load_parts leaves {first_few(uncovered, 3)} uncovered. Name every part, as in "
            "backbone=RUN_A head=RUN_B, or the whole with --load."
        )
    for keyword, source in sources.items():
        keys = [key for key in owner if owner[key] == keyword]
        holds = source.description.get("model_type", "another model")
        if lacking := [key for key in keys if key not in source.arrays]:
            raise UserError(f"{source.source} holds {holds}, without {first_few(lacking, 3)}.")
        variants = source.description.get("variant"), descriptions[0].get("variant")
        if variants[0] != variants[1] and not all(f"/{key}".startswith(head) for key in keys):
            raise UserError(
                f"--load_parts: the variants {' and '.join(map(str, variants))} differ."
            )

    arrays = {key: sources[keyword].arrays[key] for key, keyword in owner.items()}
    of_head = ("class_names", "task", "task_values", "with_maximum")
    description = descriptions[0] | {name: descriptions[1].get(name) for name in of_head}
    return Weights(" and ".join(dict.fromkeys(paths.values())), arrays, description)
