"""Which photos are near-copies of each other. docs/fit.md has the figures behind the limits."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from cvfinetune.data import decoding_threads, read_image
from cvfinetune.features._cache import FeatureCache, content_digest

_ALIKE_FEATURES, _ALIKE_SKETCHES = 0.8, 0.9
_SKETCH_SIDE, _NEIGHBOURS = 10, 8
_SIMILARITIES_AT_ONCE = 2**21

Pair = tuple[float, int, int]  # a cosine, and the places of two photos


def similar_pairs(paths: Sequence[Path], features: np.ndarray) -> list[Pair]:
    """The most similar first. Sketches find what features miss on photos unlike their training."""
    pairs = list(_close_rows(features - features.mean(0), _ALIKE_FEATURES))
    return sorted([*pairs, *_close_rows(_sketches(paths), _ALIKE_SKETCHES)], reverse=True)


def _close_rows(rows: np.ndarray, least: float) -> Iterator[Pair]:
    """Each row with its closest earlier ones, which connects a burst of any length."""
    rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-12)[:, None]
    step = max(_SIMILARITIES_AT_ONCE // len(rows), 1)
    for start in range(0, len(rows), step):
        for a, cosines in enumerate(rows[start : start + step] @ rows[: start + step].T, start):
            close = np.flatnonzero(cosines[:a] >= least)
            for b in close[np.argsort(cosines[close])[-_NEIGHBOURS:]]:
                yield float(cosines[b]), a, int(b)


def _sketches(paths: Sequence[Path]) -> np.ndarray:
    """The edges in a tiny copy of each photo."""
    cache = FeatureCache()
    keys = [f"sketch {_SKETCH_SIDE} {content_digest(path)}" for path in paths]
    copies = [cache.read(key) if cache.has(key) else None for key in keys]
    missing = [n for n, copy in enumerate(copies) if copy is None]
    for n, copy in zip(missing, tiny_copies([paths[n] for n in missing]), strict=True):
        copies[n] = copy
        cache.write(keys[n], copy)
    pixels = np.array(copies, np.int16)
    edges = [np.diff(pixels, axis=axis).reshape(len(paths), -1) for axis in (1, 2)]
    return np.hstack(edges, dtype=np.float32)


def tiny_copies(paths: Sequence[Path]) -> Iterator[np.ndarray]:
    with decoding_threads() as threads:
        yield from threads.map(_tiny, paths)


def _tiny(path: Path) -> np.ndarray:
    image = read_image(path, min_side=4 * _SKETCH_SIDE)
    return np.asarray(image.resize((_SKETCH_SIDE, _SKETCH_SIDE), Image.Resampling.BILINEAR))
