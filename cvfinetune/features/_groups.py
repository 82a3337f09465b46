"""Photos that must stay on one side of a split: copies, bursts, and those that a user groups.

Following every likeness would chain whole classes together, and unrelated ones too. A burst
differs from such a chain in that its photos are much closer to each other than to any other.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from cvfinetune.data import Photo
from cvfinetune.features._cache import content_digest
from cvfinetune.features._likeness import Link

SAME_SCENE = 0.98  # a cosine

_SHORT_BURST = 8  # never too large for a group
_MIXED_SHARE = 0.02  # of all photos: the most in a group of several classes
_APART, _BEYOND = 2, 1.5  # how much further the next photo is; how far, if none looks alike


class _Sets:
    """Disjoint sets of numbers, each known by its lowest."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))
        self.sizes = [1] * count

    def of(self, n: int) -> int:
        while self._parents[n] != n:
            self._parents[n] = self._parents[self._parents[n]]
            n = self._parents[n]
        return n

    def join(self, a: int, b: int) -> None:
        first, second = sorted((self.of(a), self.of(b)))
        if first != second:
            self._parents[second] = first
            self.sizes[first] += self.sizes[second]


class Groups(_Sets):
    """At first those of equal bytes or group.

    Attributes:
        members: Each group's count of photos by class.
        parted: The classes in which likenesses were passed over, since most photos look alike.
    """

    def __init__(self, photos: Sequence[Photo]) -> None:
        super().__init__(len(photos))
        self.labels = [photo.label for photo in photos]
        self.totals = Counter(self.labels)
        self.members = {n: Counter([label]) for n, label in enumerate(self.labels)}
        self.parted: set[str] = set()
        self._join_equal([content_digest(photo.path) for photo in photos])
        self._join_equal([photo.group for photo in photos])

    def join(self, a: int, b: int) -> None:
        first, second = sorted((self.of(a), self.of(b)))
        if first != second:
            self.members[first].update(self.members.pop(second))
            super().join(first, second)

    def join_alike(self, links: Sequence[Link], fraction: float, surely_one: float) -> None:
        """So that `fraction` of a class can still be set apart, unless cosines are `surely_one`."""
        labels, in_bursts = self.labels, set(_in_bursts(links, len(self.labels)))
        chains = _Sets(len(labels))
        for _, _, a, b in links:
            if labels[a] == labels[b]:
                chains.join(a, b)
        longest = dict.fromkeys(self.totals, 0)
        for label, size in zip(labels, chains.sizes, strict=True):
            longest[label] = max(longest[label], size)
        most_mixed = max(_MIXED_SHARE * len(labels), _SHORT_BURST)

        # Bursts first, so that they are whole before a mere likeness fills their group.
        for link in sorted(links, key=lambda x: not (x.cosine >= surely_one or x in in_bursts)):
            first, second = self.of(link.a), self.of(link.b)
            if first == second:
                continue
            ours, theirs, label = self.members[first], self.members[second], labels[link.a]
            size, total = self.sizes[first] + self.sizes[second], self.totals[label]
            is_sure = link.cosine >= surely_one
            is_burst = is_sure or link in in_bursts
            adds_classes = not (ours.keys() <= theirs.keys() or theirs.keys() <= ours.keys())
            if not is_burst and (adds_classes or label != labels[link.b]):
                continue
            if adds_classes and size > most_mixed:
                continue
            # A class whose photos all look alike is more likely an easy class than one burst.
            is_whole = any(ours[c] + theirs[c] > 0.9 * self.totals[c] for c in ours & theirs)
            is_chained = 2 * longest[label] > total or len(ours) + len(theirs) > 2
            is_long = size > max(fraction * total / 2, _SHORT_BURST)
            if is_sure or not (is_whole or (is_chained and is_long and not is_burst)):
                self.join(first, second)
            elif 2 * longest[label] > total:
                self.parted.add(label)

    def _join_equal(self, values: Sequence[Hashable]) -> None:
        firsts: dict[Hashable, int] = {}
        for n, value in enumerate(values):
            if value:
                self.join(firsts.setdefault(value, n), n)


def _in_bursts(links: Sequence[Link], n_photos: int) -> Iterator[Link]:
    """The links that hold together a set of photos which stands apart from all others."""
    sets, widths = _Sets(n_photos), [0.0] * n_photos
    undecided: dict[int, list[Link]] = {}
    for link in links:
        first, second = sorted((sets.of(link.a), sets.of(link.b)))
        if first == second:
            continue
        kept = []
        for each in (first, second):
            if link.distance >= _APART * widths[each]:
                yield from undecided.pop(each, ())
            kept.append(undecided.pop(each, []))
        shorter, longer = sorted(kept, key=len)
        longer += [*shorter, link]
        sets.join(first, second)
        undecided[first], widths[first] = longer, link.distance
    for each, held_by in undecided.items():
        if _APART * widths[each] <= _BEYOND:
            yield from held_by
