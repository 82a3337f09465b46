"""An earlier name of `cvfinetune.utils.sacred`."""

from cvfinetune.utils.sacred import SacredPlotter  # noqa: F401
