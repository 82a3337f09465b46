"""Fine-tune pretrained image classifiers with Chainer and CuPy."""

import importlib.util
from typing import TYPE_CHECKING

from cvfinetune import _bundle

if TYPE_CHECKING:
    from cvfinetune.inference import load
    from cvfinetune.kernels import accelerate

__all__ = ["__version__", "accelerate", "load"]
__version__ = "1.0.0"

_bundle.activate()


def __getattr__(name: str) -> object:
    # Importing Chainer and NumPy here would make `cvfinetune --help` slow.
    if name == "accelerate":
        from cvfinetune.kernels import accelerate

        return accelerate
    if name == "load":
        from cvfinetune.inference import load

        return load
    if not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
