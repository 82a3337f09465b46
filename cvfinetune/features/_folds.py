"""Folds for judging each photo by a model that has seen neither it nor a near-copy of it."""

from collections.abc import Sequence

import numpy as np

from cvfinetune.data import Photo
from cvfinetune.features._groups import SAME_SCENE, Groups
from cvfinetune.features._likeness import similar_pairs
from cvfinetune.tasks import Task

_LARGEST_SHARE = 0.4  # of a class, that a group of mere likenesses leaves room to set apart
_MOST_OF, _SHORT_BURST = 0.6, 8


def near_copies(photos: Sequence[Photo], features: np.ndarray, task: Task) -> np.ndarray:
    """A number for each photo, which its copies, its burst and its `--group` share."""
    strata = task.strata([photo.label for photo in photos])
    named = [photo._replace(label=name) for photo, name in zip(photos, strata, strict=True)]
    chains, groups = Groups(named), Groups(named)
    links = similar_pairs([photo.path for photo in photos], features)
    chains.join_alike(links, _LARGEST_SHARE, SAME_SCENE)
    # A chain with most of a class leaves none to judge it by, so only its closest links hold.
    limits = {
        chain: max(_SHORT_BURST, counts.total() // 10)
        for chain, counts in chains.members.items()
        if any(count > _MOST_OF * chains.totals[name] for name, count in counts.items())
    }
    for _, _, a, b in links:
        size = groups.sizes[groups.of(a)] + groups.sizes[groups.of(b)]
        if chains.of(a) == chains.of(b) and size <= limits.get(chains.of(a), size):
            groups.join(a, b)
    return np.array([groups.of(n) for n in range(len(photos))])


def dealt(groups: np.ndarray, strata: np.ndarray, k: int) -> np.ndarray:
    """Each photo's fold. Groups stay whole, and those of a stratum go to the folds in turn."""
    _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((firsts, strata[firsts]))
    return np.argsort(order)[places] % k


def stratum_numbers(photos: Sequence[Photo], targets: np.ndarray, task: Task) -> np.ndarray:
    """The row of each photo's class, or under another task a number for its stratum."""
    if targets.ndim == 1:
        return targets
    return np.unique(task.strata([photo.label for photo in photos]), return_inverse=True)[1]
