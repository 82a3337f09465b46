"""Memory for arrays, recycled once the last array that points into it is gone.

The C library returns large blocks to the system, and a page fault for every page of every
activation costs more than many a kernel. So arrays are cut from a few large regions, always at
the first gap that fits. Pages that were never needed are never touched, and take no memory.
"""

import bisect
import collections
import math
import os
import threading

import numpy as np

_SMALL = 2**16  # bytes; malloc recycles these itself
_REGION = 2**28
_CACHE_LINE = 64
_FLOAT32 = np.dtype(np.float32)


class _Region:
    def __init__(self, size: int) -> None:
        self.memory = np.empty(size + _CACHE_LINE, np.uint8)
        start = self.memory.ctypes.data + -self.memory.ctypes.data % _CACHE_LINE
        self.whole = (start, start + size)
        self.gaps = [self.whole]  # sorted, and never adjacent

    def take(self, size: int) -> int | None:
        for index, (start, stop) in enumerate(self.gaps):
            if start + size <= stop:
                self.gaps[index : index + 1] = [(start + size, stop)] if start + size < stop else []
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        first = last = bisect.bisect(self.gaps, (start, stop))
        if first > 0 and self.gaps[first - 1][1] == start:
            first, start = first - 1, self.gaps[first - 1][0]
        if last < len(self.gaps) and self.gaps[last][0] == stop:
            last, stop = last + 1, self.gaps[last][1]
        self.gaps[first:last] = [(start, stop)]


_regions: list[_Region] = []
_returned: collections.deque[tuple[_Region, int, int]] = collections.deque()
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class _Lease:
    """The base object of an array and of all its views."""

    def __init__(
        self, region: _Region, start: int, size: int, shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self.span, self.returned = (region, start, start + size), _returned
        self.__array_interface__ = {
            "version": 3,
            "typestr": dtype.str,
            "shape": shape,
            "data": (start, False),
        }

    def __del__(self) -> None:
        self.returned.append(self.span)  # without the lock, which this very thread may hold


def _take(size: int) -> tuple[_Region, int]:
    while _returned:
        region, *span = _returned.popleft()
        region.give_back(*span)
    while True:
        for region in _regions:
            if (start := region.take(size)) is not None:
                return region, start
        # Empty regions were too small. Dropping them bounds memory when shapes keep growing.
        _regions[:] = [region for region in _regions if region.gaps != [region.whole]]
        _regions.append(_Region(max(_REGION, 2 * size)))


def empty(shape: tuple[int, ...], dtype: np.dtype = _FLOAT32) -> np.ndarray:
    """An uninitialised, C-contiguous array."""
    size = dtype.itemsize * math.prod(shape)
    if size < _SMALL:
        return np.empty(shape, dtype)
    size += -size % _CACHE_LINE
    with _lock:
        region, start = _take(size)
    return np.asarray(_Lease(region, start, size, shape, dtype))
