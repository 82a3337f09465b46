"""Vision transformers as timm and transformers store them: their configs, and their keys."""

import logging
import re
from typing import Any

import numpy as np

from cvfinetune.errors import first_few
from cvfinetune.models._base import Arrays
from cvfinetune.models._config import timm_arguments, warn_once

_logger = logging.getLogger(__name__)

_TIMM_NAME = re.compile(r"(?:vit|deit)_([a-z]+)_patch(\d+)_(\d+|dinov2)")
_TIMM_SIZES = {  # embed_dim, depth, num_heads
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}
_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate")

# Our link, and its names in transformers and timm.
_TOP_LINKS: dict[str, tuple[str, ...]] = {
    "embed/patches": ("embeddings.patch_embeddings.projection", "patch_embed.proj"),
    "norm": ("layernorm", "norm"),
    "fc": ("classifier", "head"),
}
_BLOCK_LINKS = {
    "norm1": ("layernorm_before", "norm1"),
    "qkv": ("attention.attention.qkv", "attn.qkv"),
    "out": ("attention.output.dense", "attn.proj"),
    "scale1": ("layer_scale1", "ls1"),
    "norm2": ("layernorm_after", "norm2"),
    "up": ("intermediate.dense", "mlp.fc1", "mlp.weights_in"),
    "down": ("output.dense", "mlp.fc2", "mlp.weights_out"),
    "scale2": ("layer_scale2", "ls2"),
}


def shape_in(config: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments of `VisionTransformer`, or None for another kind of model.

    Raises NotImplementedError with a setting that it cannot follow.
    """
    if config.get("model_type") in ("vit", "dinov2"):
        return _transformers_shape(config)
    name = _TIMM_NAME.fullmatch(config.get("architecture", ""))
    return _timm_shape(config, *name.groups()) if name else None


def _transformers_shape(config: dict[str, Any]) -> dict[str, Any]:
    for key, value in {"hidden_act": "gelu", "num_channels": 3}.items():
        if config.get(key, value) != value:
            raise NotImplementedError(f"{key} {config[key]}")
    if dropouts := [key for key in _DROPOUTS if config.get(key)]:
        warn_once("The config's %s has no effect here.", first_few(dropouts))
    dino, width = config["model_type"] == "dinov2", config["hidden_size"]
    hidden = int(width * config["mlp_ratio"]) if dino else config["intermediate_size"]
    gated = config.get("use_swiglu_ffn", False)
    return {
        "width": width,
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "hidden": (int(hidden * 2 / 3) + 7) // 8 * 8 if gated else hidden,
        "patch": config["patch_size"],
        "grid": config["image_size"] // config["patch_size"],
        "eps": config["layer_norm_eps"],
        "qkv_bias": config.get("qkv_bias", True),
        "gated": gated,
        "layer_scale": dino,
        "pool_patches": dino,
    }


def _timm_shape(config: dict[str, Any], size: str, patch: str, side: str) -> dict[str, Any] | None:
    dino = side == "dinov2"
    gated = dino and size == "giant"
    if not gated and size not in _TIMM_SIZES:
        return None
    width, depth, heads = (1536, 40, 24) if gated else _TIMM_SIZES[size]
    usual: dict[str, Any] = {"embed_dim": width, "depth": depth, "num_heads": heads}
    usual |= {"patch_size": int(patch)}
    usual |= {"img_size": config["pretrained_cfg"]["input_size"][-1], "global_pool": "token"}
    given = usual | timm_arguments(config)
    given["global_pool"] = config.get("global_pool", given["global_pool"])
    for key, value in given.items():
        if key not in usual or (key == "global_pool" and value != "token"):
            raise NotImplementedError(f"{key} {value}")
    for key in ("img_size", "patch_size"):  # a side, or a pair of them
        given[key], *others = set(np.ravel(given[key]).tolist())
        if others:
            raise NotImplementedError(f"an oblong {key}")
    return {
        "width": given["embed_dim"],
        "depth": given["depth"],
        "heads": given["num_heads"],
        "hidden": given["embed_dim"] * 8 // 3 if gated else given["embed_dim"] * 4,
        "patch": given["patch_size"],
        "grid": given["img_size"] // given["patch_size"],
        "gated": gated,
        "layer_scale": dino,
        "pool_patches": dino and not config.get("num_classes"),  # timm's own head reads the token
    }


def with_our_paths(arrays: Arrays) -> Arrays:
    """A key of neither library stays as it is."""
    named = {re.sub(r"^(vit|dinov2)\.", "", key): array for key, array in arrays.items()}
    if unused := [key for key in named if key.endswith("mask_token") or key.startswith("pooler.")]:
        _logger.info("Left out what only pretraining uses: %s.", first_few(unused))
    for query in [key for key in named if ".query." in key]:
        keys = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(key in named for key in keys):
            named[query.replace("query", "qkv")] = np.concatenate([named.pop(key) for key in keys])

    ours: dict[str, np.ndarray] = {}
    for key, array in named.items():
        if key.endswith("cls_token"):
            ours["embed/token/b"] = array.reshape(-1)
        elif key.endswith(("position_embeddings", "pos_embed")):
            ours["embed/positions/b"] = array.reshape(-1, array.shape[-1])
        elif key not in unused:
            ours[_our_path(key)] = array
    return ours


def _our_path(key: str) -> str:
    theirs, _, name = key.rpartition(".")
    parent, links = "", _TOP_LINKS
    if block := re.fullmatch(r"(?:encoder\.layer|blocks)\.(\d+)\.(.+)", theirs):
        parent, theirs, links = f"block{int(block[1]) + 1:02}/", block[2], _BLOCK_LINKS
    for link, names in links.items():
        if theirs in names:
            is_norm = link.startswith(("norm", "scale"))
            weight, bias = ("gamma", "beta") if is_norm else ("W", "b")
            ours = dict.fromkeys(["weight", "lambda1"], weight) | {"bias": bias}
            return f"{parent}{link}/{ours.get(name, name)}"
    return key
