"""The config files that hub models keep beside their weights, from timm or transformers."""

import contextlib
import functools
import json
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from cvfinetune._text import read_text
from cvfinetune.errors import UserError
from cvfinetune.models._families import config_types

# A run reads a config several times.
warn_once = functools.cache(logging.getLogger(__name__).warning)

PROCESSOR_FILE = "preprocessor_config.json"
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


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


def timm_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """The model_args that change the backbone."""
    given = config.get("model_args", {}).items()
    return {
        key: value
        for key, value in given
        if key != "num_classes" and (key, value) != ("in_chans", 3)
    }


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
            has_head = "ForImageClassification" in str(config.get("architectures"))
            labels = config.get("id2label") or {}
            names = [labels[str(row)] for row in range(len(labels))]
        else:
            return {}
        names = _distinct(names) if has_head else None
    return {"preprocessing": preprocessing, "class_names": names, "has_head": has_head}


def _distinct(names: list[str]) -> list[str] | None:
    """A name identifies a row of the head, and ImageNet has two cranes."""
    if names == [f"LABEL_{row}" for row in range(len(names))]:  # stand-ins, or none at all
        return None
    counts = Counter(names)
    return [str(name) if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(names)]


def _timm_preprocessing(timm: dict[str, Any]) -> dict[str, Any]:
    return {
        "size": timm["input_size"][-1],
        "framing": "squash" if timm.get("crop_mode") == "squash" else "crop",
        "crop_fraction": timm["crop_pct"],
        **{key: timm[key] for key in ("interpolation", "mean", "std")},
    }


def _processor_beside(config_path: Path, config: dict[str, Any]) -> dict[str, Any]:
    path = config_path.with_name(PROCESSOR_FILE)
    usual = {"size": config.get("image_size", 224), "resample": 3, **_IMAGENET}
    usual |= config_types()[config["model_type"]]
    if not path.is_file():
        warn_once("There is no %s. Taking the usual preprocessing of its kind.", path)
        return _transformers_preprocessing(usual)
    with reading(path) as processor:
        given = {key: value for key, value in processor.items() if value is not None}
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
