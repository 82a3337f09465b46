"""What works out its own settings: `fit`."""

import importlib
from typing import Any

from cvfinetune.auto._fit import Stopped, fit, run_fit
from cvfinetune.auto._review import review_photos, write_doubts

__all__ = ["RateSweep", "find_rate", "fit"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # released here, and now in a higher layer
        return getattr(importlib.import_module("cvfinetune.experiments"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
