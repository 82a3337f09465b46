"""The config files that hub models keep beside their weights."""

import json
from pathlib import Path
from typing import Any

from cvfinetune._text import read_text
from cvfinetune.errors import UserError


def description_beside(weights: Path) -> dict[str, Any]:
    """The preprocessing in the config.json that timm keeps beside its weights."""
    path = weights.with_name("config.json")
    try:
        config = json.loads(read_text(path)) if path.is_file() else {}
        if "pretrained_cfg" not in config:
            return {}
        timm = config["pretrained_cfg"]
        preprocessing = {
            "size": timm["input_size"][-1],
            "framing": "squash" if timm.get("crop_mode") == "squash" else "crop",
            "crop_fraction": timm["crop_pct"],
            **{key: timm[key] for key in ("interpolation", "mean", "std")},
        }
    except (json.JSONDecodeError, LookupError, TypeError) as error:
        raise UserError(f"{path} is not a config as timm writes it ({error!r}).") from error
    return {"preprocessing": preprocessing}
