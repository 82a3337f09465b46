"""A validation split that no near-copy of a training photo gets into."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cvfinetune._storage import SPLIT_COLUMNS
from cvfinetune.data import Photo, csv_rows
from cvfinetune.errors import UserError, first_few
from cvfinetune.features._cache import content_digest
from cvfinetune.features._likeness import similar_pairs

logger = logging.getLogger(__name__)

_SAME_SCENE = 0.98  # a cosine
_USUAL_FRACTION, _MOST_HELD_OUT = 0.15, 2000


class Holdout(NamedTuple):
    """For each photo: whether it is held out, and the number of the group that it stays with."""

    is_held: list[bool]
    groups: Sequence[int | None]

    def write(self, path: Path, photos: Sequence[Photo]) -> None:
        with csv_rows(path, *SPLIT_COLUMNS) as write:
            for photo, is_held, group in zip(photos, *self, strict=True):
                write(str(photo.path.absolute()), photo.label, "val" if is_held else "train", group)


def usual_fraction(n_photos: int) -> float:
    """The share that is held out unless a user names one."""
    return min(_USUAL_FRACTION, _MOST_HELD_OUT / n_photos)


def hold_out(photos: Sequence[Photo], features: np.ndarray, fraction: float, seed: int) -> Holdout:
    """Hold out about that share of each class, in whole groups, and never all of a class."""
    labels, paths = [photo.label for photo in photos], [photo.path for photo in photos]
    digests = list(map(content_digest, paths))
    links = similar_pairs(paths, features)
    for surely_one in (_SAME_SCENE, np.inf):
        groups = _Groups(photos)
        # A class whose photos all look alike is more likely an easy class than one burst.
        parted = {
            labels[a]
            for similarity, a, b in links
            if not groups.join(a, b, unless_whole_class=similarity < surely_one)
        }
        # By content, so that a few photos more or less change little of the split.
        order = sorted(
            groups.members, key=lambda n: sha256(f"{seed} {digests[n]}".encode()).digest()
        )
        held = _choose(groups, order, fraction)
        if len({labels[n] for n in range(len(labels)) if groups.of(n) in held}) > 1:
            break
    if not held:
        groups, parted = check_divisible(photos), set(labels)
        held = _choose(groups, list(groups.members), fraction)
    numbers: dict[int, int] = {}
    roots = [groups.of(n) for n in range(len(labels))]
    holdout = Holdout(
        [root in held for root in roots], [numbers.setdefault(r, len(numbers) + 1) for r in roots]
    )
    _announce(holdout, labels, parted, fraction)
    return holdout


def check_divisible(photos: Sequence[Photo]) -> "_Groups":
    """Needs no features, so a run can ask before it spends time or replaces anything."""
    groups = _Groups(photos)
    if not _choose(groups, list(groups.members), 0):
        raise UserError(
            "No photo can be held out for validation. A class needs at least two photos that are "
            "no copies of each other, and that share no --group."
        )
    return groups


class _Groups:
    """Disjoint sets of photos. `members` has each set's count of photos by class."""

    def __init__(self, photos: Sequence[Photo]) -> None:
        labels = [photo.label for photo in photos]
        self.totals = Counter(labels)
        self.members = {n: Counter([label]) for n, label in enumerate(labels)}
        self._parents = list(range(len(labels)))
        self._join_equal([content_digest(photo.path) for photo in photos])
        self._join_equal([photo.group for photo in photos])

    def of(self, n: int) -> int:
        while self._parents[n] != n:
            self._parents[n] = self._parents[self._parents[n]]
            n = self._parents[n]
        return n

    def join(self, a: int, b: int, unless_whole_class: bool = False) -> bool:
        first, second = sorted((self.of(a), self.of(b)))
        if first == second:
            return True
        ours, theirs = self.members[first], self.members[second]
        shared = ours.keys() & theirs.keys()
        if unless_whole_class and any(ours[c] + theirs[c] > 0.9 * self.totals[c] for c in shared):
            return False
        ours.update(self.members.pop(second))
        self._parents[second] = first
        return True

    def _join_equal(self, values: Sequence[Hashable]) -> None:
        firsts: dict[Hashable, int] = {}
        for n, value in enumerate(values):
            if value:
                self.join(firsts.setdefault(value, n), n)


def _choose(groups: _Groups, order: list[int], fraction: float) -> set[int]:
    """In this order, every group that brings the classes closer to their share."""
    totals, taken, held = groups.totals, Counter[str](), set[int]()

    def miss(label: str, count: int) -> float:
        wanted = max(fraction * totals[label], 1)
        return (count - wanted) ** 2 / wanted

    def take(group: int) -> None:
        members = groups.members[group]
        if all(taken[c] + n < totals[c] for c, n in members.items()):
            taken.update(members)
            held.add(group)

    for group in order:
        members = groups.members[group].items()
        if sum(miss(c, taken[c] + n) - miss(c, taken[c]) for c, n in members) < 0:
            take(group)
    # A class whose groups are all too large gives up its smallest, if that leaves it half.
    by_class = defaultdict(list)
    for group in sorted(order, key=lambda group: groups.members[group].total()):
        for label in groups.members[group]:
            by_class[label].append(group)
    for label, candidates in by_class.items():
        for group in candidates:
            members = groups.members[group].items()
            if not taken[label] and (
                not held or all(taken[c] + n <= totals[c] / 2 for c, n in members)
            ):
                take(group)
    return held


def _announce(holdout: Holdout, labels: Sequence[str], parted: set[str], fraction: float) -> None:
    sizes = [size for size in Counter(holdout.groups).values() if size > 1]
    together = f" {sum(sizes):,} photos that are alike or grouped stay in {len(sizes):,} groups."
    held = [label for label, is_held in zip(labels, holdout.is_held, strict=True) if is_held]
    counts = f"{len(held):,} of {len(labels):,}"
    logger.info("Holding out %s photos for validation.%s", counts, together * bool(sizes))
    if len(held) < fraction * len(labels) / 2:
        logger.warning("That is far less than %g of them, so validation is rough.", fraction)
    if unchecked := sorted(set(labels) - set(held)):
        logger.warning("Too few different photos to validate: %s.", first_few(unchecked))
    if flattered := sorted(parted & set(held)):
        logger.warning(
            "Nearly all photos look alike, so validation may flatter: %s.", first_few(flattered)
        )
