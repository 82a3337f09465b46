"""A validation split that no near-copy of a training photo gets into."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cvfinetune._storage import SPLIT_COLUMNS, csv_rows
from cvfinetune.data import Photo
from cvfinetune.errors import UserError, first_few
from cvfinetune.features._cache import content_digest
from cvfinetune.features._groups import SAME_SCENE, Groups
from cvfinetune.features._likeness import similar_pairs
from cvfinetune.tasks import Task, as_words

logger = logging.getLogger(__name__)

_USUAL_FRACTION, _MOST_HELD_OUT = 0.15, 2000


class Holdout(NamedTuple):
    """For each photo: whether it is held out, and the number of the group that it stays with."""

    is_held: list[bool]
    groups: Sequence[int | None]

    def write(self, path: Path, photos: Sequence[Photo]) -> None:
        with csv_rows(path, *SPLIT_COLUMNS) as write:
            for photo, is_held, group in zip(photos, *self, strict=True):
                split = "val" if is_held else "train"
                write(str(photo.path.absolute()), as_words(photo.label), split, group)


def usual_fraction(n_photos: int) -> float:
    """The share that is held out unless a user names one."""
    return min(_USUAL_FRACTION, _MOST_HELD_OUT / n_photos)


def hold_out(
    photos: Sequence[Photo],
    features: np.ndarray,
    fraction: float,
    seed: int,
    task: Task | None = None,
) -> Holdout:
    """Hold out about that share of each class, in whole groups, and never all of a class."""
    photos = _by_strata(photos, task)
    labels = [photo.label for photo in photos]
    for groups, order in _groupings(photos, features, fraction, seed):
        held, parted = _choose(groups, order, fraction), groups.parted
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


def deal_folds(
    photos: Sequence[Photo],
    features: np.ndarray,
    k: int,
    seed: int,
    task: Task | None = None,
    *,
    strict: bool = True,
) -> list[int]:
    """Each photo's fold, from 0. Groups stay whole, and each class is spread evenly.

    Unless `strict`, a fold may stay empty, and a class may lie in one fold without a warning.
    """
    photos = _by_strata(photos, task)
    for groups, order in _groupings(photos, features, 1 / k, seed):
        counts, sizes, folds = [Counter[str]() for _ in range(k)], [0] * k, {}
        for group in sorted(order, key=groups.sizes.__getitem__, reverse=True):
            members = groups.members[group]
            crowding = [
                sum(n * c[x] / groups.totals[x] for x, n in members.items()) for c in counts
            ]
            _, _, fold = min(zip(crowding, sizes, range(k), strict=True))
            folds[group] = fold
            counts[fold].update(members)
            sizes[fold] += groups.sizes[group]
        if all(sizes):
            break
    if strict and not all(sizes):
        raise UserError(
            f"There are only {len(order):,} photos or groups of photos that belong together, which "
            f"cannot fill {k} folds. Give a smaller --folds."
        )
    lone = sorted(x for c in counts for x, n in c.items() if n == groups.totals[x])
    if strict and lone:
        logger.warning("Wholly in one fold, and so unknown when it validates: %s.", first_few(lone))
    return [folds[groups.of(n)] for n in range(len(photos))]


def check_divisible(photos: Sequence[Photo], task: Task | None = None) -> Groups:
    """Needs no features, so a run can ask before it spends time or replaces anything."""
    groups = Groups(_by_strata(photos, task))
    if not _choose(groups, list(groups.members), 0):
        raise UserError(
            "No photo can be held out for validation. A class needs at least two photos that are "
            "no copies of each other, and that share no --group."
        )
    return groups


def _by_strata(photos: Sequence[Photo], task: Task | None) -> Sequence[Photo]:
    """From here on, a class is whatever the task wants on both sides of a split."""
    if task is None:
        return photos
    strata = task.strata([photo.label for photo in photos])
    return [photo._replace(label=name) for photo, name in zip(photos, strata, strict=True)]


def _groupings(
    photos: Sequence[Photo], features: np.ndarray, fraction: float, seed: int
) -> Iterator[tuple[Groups, list[int]]]:
    """The groups and their order, and then looser ones, for if those cannot be divided."""
    paths = [photo.path for photo in photos]
    # By content, so that a few photos more or less change little of the split.
    draws = [sha256(f"{seed} {content_digest(path)}".encode()).digest() for path in paths]
    links = similar_pairs(paths, features)
    for surely_one in (SAME_SCENE, np.inf):
        groups = Groups(photos)
        groups.join_alike(links, fraction, surely_one)
        yield groups, sorted(groups.members, key=draws.__getitem__)


def _choose(groups: Groups, order: list[int], fraction: float) -> set[int]:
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

    def helps(group: int, sign: int) -> bool:
        members = groups.members[group].items()
        return sum(miss(c, taken[c] + sign * n) - miss(c, taken[c]) for c, n in members) < 0

    for group in order:
        if helps(group, +1):
            take(group)
    for group in order:  # one of several classes may have been too much for one of them
        if group in held and helps(group, -1):
            taken.subtract(groups.members[group])
            held.remove(group)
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
            "Most photos look alike, so validation may flatter: %s.", first_few(flattered)
        )
