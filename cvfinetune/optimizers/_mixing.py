"""Mixup and cutmix."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cvfinetune.tasks import as_probabilities


@dataclass(frozen=True)
class Mixing:
    """Mixes each image with its mirror partner in the batch, by a share from Beta(alpha, alpha).

    `mixup` and `cutmix` are the two alphas. With both, each batch gets one of the two.
    """

    n_classes: int
    mixup: float = 0.0
    cutmix: float = 0.0

    def __call__(self, images: Any, labels: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        """NCHW images and their labels give new images and rows of probabilities."""
        if self.cutmix and (not self.mixup or rng.random() < 0.5):
            images, own = _swap_patch(images, float(rng.beta(self.cutmix, self.cutmix)), rng)
        else:
            own = float(rng.beta(self.mixup, self.mixup)) if self.mixup else 1.0
            images = own * images + (1 - own) * images[::-1]
        rows = as_probabilities(labels, self.n_classes)
        return images, own * rows + (1 - own) * rows[::-1]


def _swap_patch(images: Any, own: float, rng: np.random.Generator) -> tuple[Any, float]:
    """The new images, and the share that each kept once the patch was cut off at the edges."""
    patch, swapped = [], 1.0
    for side in images.shape[-2:]:
        centre, half = int(rng.integers(side)), int(side * math.sqrt(1 - own) / 2)
        start, stop = max(centre - half, 0), min(centre + half, side)
        patch.append(slice(start, stop))
        swapped *= (stop - start) / side
    mixed = images.copy()
    mixed[..., patch[0], patch[1]] = images[::-1][..., patch[0], patch[1]]
    return mixed, 1 - swapped
