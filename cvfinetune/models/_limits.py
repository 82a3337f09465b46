"""The largest model that a config or a weights file may ask for."""

from typing import Any

from cvfinetune.errors import UserError

# timm's and transformers' largest image models have 100 blocks, and 1.9 billion parameters.
_MOST = {"depth": 256, "kernel": 64, "grid": 256, "parameters": 2_500_000_000}
_MOST_OTHERWISE = 2**16


def within_limits(**sizes: Any) -> None:
    """Call it before any link is made. A size may be a list of them."""
    for name, given in sizes.items():
        most = _MOST.get(name, _MOST_OTHERWISE)
        for size in given if isinstance(given, list | tuple) else [given]:
            if not (isinstance(size, int) and 1 <= size <= most):
                raise UserError(
                    f"The model's config states {size!r:.40} for its {name}. The limit is a whole "
                    f"number from 1 to {most:,}."
                )
