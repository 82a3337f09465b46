"""The closest rows of a matrix, in a time that is linear in their number."""

import math
from collections.abc import Iterator

import numpy as np

_NEIGHBOURS, _LEAF = 8, 256


def close_rows(rows: np.ndarray, least: float, n_trees: int) -> tuple[np.ndarray, ...]:
    """Cosines of `least` or more, and the places of their two rows. `rows` become unit vectors.

    Each row is paired with its closest earlier ones, which connects a burst of any length. Only
    rows that share a leaf in one of several random trees are compared, as close ones nearly
    always do.
    """
    rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-12)[:, None]
    cosines = np.full((len(rows), _NEIGHBOURS), -1, np.float32)
    others = np.full(cosines.shape, -1, np.int32)
    rng, is_earlier = np.random.default_rng(0), np.tri(_LEAF, k=-1, dtype=bool)
    for _ in range(n_trees if len(rows) > _LEAF else 1):
        for leaf in _leaves(rows, rng):
            block = rows[leaf]
            found = block @ block.T
            is_close = (found >= least) & is_earlier[: len(leaf), : len(leaf)]
            hits, partners = np.flatnonzero(is_close.any(1)), np.flatnonzero(is_close.any(0))
            if not len(hits):
                continue
            own, theirs, pairs = leaf[hits], leaf[partners], np.ix_(hits, partners)
            is_new = is_close[pairs]
            for known in others[own].T:
                is_new &= known[:, None] != theirs
            both = np.hstack([cosines[own], np.where(is_new, found[pairs], -1)])
            places = np.hstack([others[own], np.where(is_new, theirs, -1)])
            best = np.argpartition(both, -_NEIGHBOURS)[:, -_NEIGHBOURS:]
            cosines[own] = np.take_along_axis(both, best, 1)
            others[own] = np.take_along_axis(places, best, 1)
    is_found = others >= 0
    return cosines[is_found], np.nonzero(is_found)[0], others[is_found]


def _leaves(rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Equal parts, each in ascending order, made by halving along the lines between random rows."""
    n_leaves = math.ceil(len(rows) / _LEAF)
    ends = rows[rng.integers(len(rows), size=(2, n_leaves.bit_length()))]
    heights = (ends[0] - ends[1]) @ rows.T
    parts = [(np.arange(len(rows)), n_leaves, 0)]
    while parts:
        members, n_leaves, depth = parts.pop()
        if n_leaves == 1:
            yield np.sort(members)
            continue
        n_lower = n_leaves // 2
        cut = len(members) * n_lower // n_leaves
        members = members[np.argpartition(heights[depth, members], cut)]
        parts.append((members[:cut], n_lower, depth + 1))
        parts.append((members[cut:], n_leaves - n_lower, depth + 1))
