"""ResNets as transformers stores them, in the terms of timm."""

import re
from typing import Any

from cvfinetune.models._base import Arrays

# These change the result but no tensor's shape, so loading would not notice.
_FIXED = {
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
_RENAMES = {
    r"^resnet\.": "",
    r"^classifier\.1\.": "fc.",
    r"^embedder\.embedder\.": "layer.0.",
    r"^encoder\.stages\.(\d)\.layers\.": lambda found: f"layer{int(found[1]) + 1}.",
    r"\blayer\.(\d)\.convolution\.": lambda found: f"conv{int(found[1]) + 1}.",
    r"\blayer\.(\d)\.normalization\.": lambda found: f"bn{int(found[1]) + 1}.",
    r"\.shortcut\.convolution\.": ".downsample.0.",
    r"\.shortcut\.normalization\.": ".downsample.1.",
}


def blocks_in(config: dict[str, Any]) -> tuple[bool, tuple[int, ...]]:
    """Whether they are bottlenecks, and how many each stage has."""
    for key, value in _FIXED.items():
        if config.get(key, value) != value:
            raise NotImplementedError(f"{key} {config[key]}")
    return config["layer_type"] == "bottleneck", tuple(config["depths"])


def with_timm_keys(arrays: Arrays) -> Arrays:
    """Arrays in any other layout stay as they are."""
    if not any("embedder.embedder." in key for key in arrays):
        return arrays
    return {_timm_key(key): array for key, array in arrays.items()}


def _timm_key(key: str) -> str:
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
    return key
