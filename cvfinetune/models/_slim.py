"""Inception-v3 checkpoints of TF-slim, with their variables saved as npz."""

import logging

from cvfinetune.errors import UserError, first_few
from cvfinetune.models._base import Arrays

_logger = logging.getLogger(__name__)
_SCOPE, _LOGITS = "InceptionV3/", "Logits/Conv2d_1c_1x1"
_NAMES = {
    "weights": "conv/W",
    "BatchNorm/beta": "bn/beta",
    "BatchNorm/moving_mean": "bn/avg_mean",
    "BatchNorm/moving_variance": "bn/avg_var",
}


def from_slim(arrays: Arrays, units: list[str]) -> Arrays:
    """The arrays under our paths, and with our order of axes. Others' stay as they are."""
    if not any(key.removeprefix(_SCOPE).startswith("Conv2d_1a_3x3/") for key in arrays):
        return arrays
    given = {key.removeprefix(_SCOPE): array for key, array in arrays.items()}
    # Slim's names sort by block, branch and depth, which is the order of our units.
    scopes = sorted(
        key.removesuffix("/weights")
        for key in given
        if key.startswith(("Conv2d_", "Mixed_")) and key.endswith("/weights")
    )
    if len(scopes) != len(units):
        raise UserError(
            f"This is a TF-slim checkpoint with {len(scopes)} convolutions, and not one of "
            f"Inception-v3, which has {len(units)}."
        )
    paths = {
        f"{scope}/{theirs}": f"{unit}/{ours}"
        for scope, unit in zip(scopes, units, strict=True)
        for theirs, ours in _NAMES.items()
    } | {f"{_LOGITS}/weights": "fc/W", f"{_LOGITS}/biases": "fc/b"}
    if unused := sorted(given.keys() - paths.keys()):  # the auxiliary head, the optimizer's state
        _logger.info("Not loaded from the TF-slim checkpoint: %s", first_few(unused))
    found = {path: given[key] for key, path in paths.items() if key in given}
    found = {k: v.transpose(3, 2, 0, 1) if v.ndim == 4 else v for k, v in found.items()}
    if "fc/W" in found:
        found["fc/W"] = found["fc/W"].reshape(len(found["fc/W"]), -1)
    return found
