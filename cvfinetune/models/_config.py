"""The config files that hub models keep beside their weights, from timm or transformers."""

import contextlib
import functools
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from cvfinetune._text import read_text
from cvfinetune.errors import UserError, first_few
from cvfinetune.kernels import ACTIVATIONS
from cvfinetune.models._base import Arrays
from cvfinetune.models._families import config_types

_logger = logging.getLogger(__name__)
warn_once = functools.cache(_logger.warning)  # a run reads a config several times

PROCESSOR_FILE = "preprocessor_config.json"
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
PROBLEM_TYPES = {  # transformers' names for our tasks
    "classification": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
TIMM_FRAMINGS = {"crop": "center", "squash": "squash", "pad": "border"}
_TIMM_POOLINGS = {"g_avg": "avg", "avg": "avg", "tf_avg": "avg", "max": "max"}
_THEIR_ACTIVATIONS = {
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new"], "gelu_tanh"),
    "swish": "silu",
    "hardswish": "hard_swish",
}
_DROPOUT = re.compile(r"drop(out(_prob)?|(_path|_block)?_rate)$")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[dict[str, Any]]:
    """Yields a JSON file's content, and blames the file for what is not where it should be."""
    try:
        yield dict(json.loads(read_text(path)))
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise UserError(
            f"{path} is not a config as timm or transformers writes it ({error!r})."
        ) from error


def has_processor(config: dict[str, Any]) -> bool:
    return config.get("model_type") in config_types()


def has_classifier(config: dict[str, Any]) -> bool:
    return "ForImageClassification" in str(config.get("architectures"))


def activation_in(config: dict[str, Any], key: str) -> str:
    name = _THEIR_ACTIVATIONS.get(config[key], config[key])
    if name not in ACTIVATIONS:
        raise NotImplementedError(f"{key} {name}")
    return name


def warn_of_dropout(settings: dict[str, Any]) -> None:
    if dropouts := [key for key, value in settings.items() if _DROPOUT.search(key) and value]:
        warn_once("The config's %s has no effect here. See --drop_path.", first_few(dropouts))


def without(arrays: Arrays, pattern: str, what: str | None = None) -> Arrays:
    """Those whose keys do not match. `what` tells the user what the others are."""
    unused = {key: None for key in arrays if re.search(pattern, key)}
    if unused and what:
        _logger.info("Left out %s: %s.", what, first_few(unused, 3))
    return {key: array for key, array in arrays.items() if key not in unused}


def timm_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """The model_args that change the backbone, and its pooling if the config names one."""
    given = config.get("model_args") or {}
    warn_of_dropout(given)
    given = given | {"global_pool": config.get("global_pool") or given.get("global_pool")}
    idle = [("in_chans", 3), ("global_pool", None), ("global_pool", "")]
    return {
        key: value
        for key, value in given.items()
        if key != "num_classes" and (key, value) not in idle and not _DROPOUT.search(key)
    }


def timm_keywords(config: dict[str, Any], known: Iterable[str] = ()) -> dict[str, Any]:
    """A convolutional network's name, its pooling, and the model_args, which must be `known`."""
    arguments = timm_arguments(config)
    pooling = arguments.pop("global_pool", "avg").removeprefix("fast")
    if pooling.endswith("avgmax"):
        raise NotImplementedError(f"global_pool {pooling}")
    if unknown := {key: value for key, value in arguments.items() if key not in known}:
        raise NotImplementedError(f"the model_args {unknown}")
    pooled = {"pooling": "max"} if pooling == "max" else {}
    return {"name": config["architecture"], **pooled, **arguments}


def timm_config(name: str, arguments: dict[str, Any], pooling: str) -> dict[str, Any]:
    """The reverse of `timm_keywords`."""
    if pooling not in _TIMM_POOLINGS:
        raise NotImplementedError(f"the pooling {pooling}")
    pooled = {"global_pool": _TIMM_POOLINGS[pooling]}
    return {"architecture": name, **pooled, "model_args": arguments | pooled, "pretrained_cfg": {}}


def description_beside(weights: Path) -> dict[str, Any]:
    """The preprocessing and the class names in the config files beside a weights file."""
    path = weights.with_name("config.json")
    if not path.is_file():
        return {}
    with reading(path) as config:
        if "pretrained_cfg" in config:
            preprocessing = _timm_preprocessing(config["pretrained_cfg"])
            has_head, names = config.get("num_classes") != 0, config.get("label_names") or []
        elif has_processor(config):
            preprocessing = _processor_beside(path, config)
            has_head = has_classifier(config)
            labels = config.get("id2label") or {}
            names = [labels[str(row)] for row in range(len(labels))]
        else:
            return {}
        names = _distinct(names) if has_head else None
        tasks = {theirs: ours for ours, theirs in PROBLEM_TYPES.items() if ours != "classification"}
        task = tasks.get(config.get("problem_type", "")) if has_head else None
    described = {"preprocessing": preprocessing, "class_names": names, "has_head": has_head}
    return described | ({"task": task} if task else {})


def _distinct(names: list[str]) -> list[str] | None:
    """A name identifies a row of the head, and ImageNet has two cranes."""
    if names == [f"LABEL_{row}" for row in range(len(names))]:  # stand-ins, or none at all
        return None
    counts = Counter(names)
    return [str(name) if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(names)]


def _timm_preprocessing(timm: dict[str, Any]) -> dict[str, Any]:
    framings = {theirs: ours for ours, theirs in TIMM_FRAMINGS.items()}
    return {
        "size": timm["input_size"][-1],
        "framing": framings.get(timm.get("crop_mode", ""), "crop"),
        "crop_fraction": timm["crop_pct"],
        **{key: timm[key] for key in ("interpolation", "mean", "std")},
    }


def _processor_beside(config_path: Path, config: dict[str, Any]) -> dict[str, Any]:
    path = config_path.with_name(PROCESSOR_FILE)
    side = (config.get("vision_config") or config).get("image_size", 224)
    usual = {"size": side, "resample": 3, **_IMAGENET}
    usual |= config_types()[config["model_type"]]
    if not path.is_file() and path.with_name("processor_config.json").is_file():
        path = path.with_name("processor_config.json")  # as saved together with a tokenizer
    if not path.is_file():
        warn_once("There is no %s. Taking the usual preprocessing of its kind.", path)
        return _transformers_preprocessing(usual)
    with reading(path) as processor:
        stated = processor.get("image_processor", processor)
        given = {key: value for key, value in stated.items() if value is not None}
        if patches := given.get("max_num_patches"):  # NaFlex, for which we take the square
            given["size"] = math.isqrt(patches) * given.get("patch_size", 16)
        fallback = {key: usual[key] for key in ("size", "resample", "image_mean", "image_std")}
        return _transformers_preprocessing(fallback | given)


def _transformers_preprocessing(processor: dict[str, Any]) -> dict[str, Any]:
    size, fraction = _side(processor["size"]), 1.0
    crops = "shortest_edge" in str(processor["size"])
    if "crop_pct" in processor:
        crops = size < 384  # transformers squashes from there on
        fraction = processor["crop_pct"] if crops else 1.0
    elif processor.get("do_center_crop"):
        side = _side(processor["crop_size"])
        size, fraction, crops = side, min(side / size, 1.0), True
    normalizes, rescales = (processor.get(key, True) for key in ("do_normalize", "do_rescale"))
    return {
        "size": size,
        "framing": "crop" if crops else "squash",
        "crop_fraction": fraction,
        "interpolation": Image.Resampling(processor["resample"]).name.lower(),
        "white": 255 * processor.get("rescale_factor", 1 / 255) if rescales else 255,
        "mean": processor["image_mean"] if normalizes else [0] * 3,
        "std": processor["image_std"] if normalizes else [1] * 3,
    }


def _side(size: Any) -> int:
    return size.get("shortest_edge") or size["height"] if isinstance(size, dict) else size
