"""What programs for 0.12 expect of a model.

`--model_type` builds the core's models, so importing cvmodelz adds these members to their base.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import chainer
import chainer.functions as F

from cvfinetune.models import Model, Weights, save_weights

Source = str | os.PathLike[str] | None


@dataclass
class ModelInfo:
    name: str
    input_size: int
    feature_size: int
    feature_layer: str
    classifier_layers: list[str]
    prepare_func: Callable[..., Any]
    conv_map_layer: str | None = None  # what global pooling reads, where the model has that

    @property
    def n_conv_maps(self) -> int:
        return self.feature_size


class _Meta:
    """Like a property, but a model that has a `meta` of its own can still set it."""

    def __get__(self, model: Model | None, owner: type) -> Any:
        if model is None:
            return self
        *_, features, head = stages = model.stages()
        maps = next((a.name for a, b in pairwise(stages) if b.run == model.global_pool), None)
        # Remembered, since a classifier that joins features gives the head a wider input.
        width = model.__dict__.setdefault("_feature_size", model.clf_layer.in_size)
        size = model.preprocessing.size
        return ModelInfo(
            model.model_type, size, width, features.name, [head.name], model.prepare, maps
        )


class _Pool:
    """`model.pool(maps)`. It hides while links are added, since one may have this name."""

    def __get__(self, model: Model | None, owner: type) -> Any:
        if model is not None and model.within_init_scope:
            raise AttributeError("pool")
        return self if model is None else model.global_pool


def extract(model: Model, x: Any) -> Any:
    """The features that the head takes."""
    return model(x, layer_name=model.meta.feature_layer)


def loss(
    model: Model, pred: Any, gt: Any, *, loss_func: Any = F.softmax_cross_entropy, **kwargs: Any
) -> chainer.Variable:
    return loss_func(pred, gt, **kwargs)


def accuracy(model: Model, pred: Any, gt: Any) -> chainer.Variable:
    return F.accuracy(pred, gt)


def save(model: Model, path: str | os.PathLike[str]) -> None:
    save_weights(os.fspath(path), model)


def load(
    model: Model, weights: Source, *, path: str = "", strict: bool = False, headless: bool = False
) -> None:
    if weights is not None:
        Weights.read(weights).below(path).load_into(model, keep_head=not headless, strict=strict)


def load_for_inference(
    model: Model, weights: Source, n_classes: int, *, feat_size: int | None = None, **kwargs: Any
) -> None:
    model.reinitialize_clf(n_classes, feat_size)
    model.load(weights, **kwargs)


def load_for_finetune(model: Model, weights: Source, n_classes: int, **kwargs: Any) -> None:
    model.load_for_inference(weights, n_classes, **kwargs | {"headless": True})


def install() -> None:
    Model.meta, Model.pool = _Meta(), _Pool()
    for method in (extract, loss, accuracy, save, load, load_for_inference, load_for_finetune):
        setattr(Model, method.__name__, method)
