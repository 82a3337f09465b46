"""Memory for arrays, recycled once the last array that points into it is gone.

The C library returns large blocks to the system, and a page fault for every page of every
activation costs more than most kernels.
"""

import collections
import math
import os
import threading

import numpy as np

_SMALL = 2**14  # elements; malloc recycles these itself
_SPARE = 2**27  # elements (512 MB) that may be held beyond the most that was ever in use
_CACHE_LINE = 64


class _Block:
    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = np.empty(4 * size + _CACHE_LINE, np.uint8)
        start = self.memory.ctypes.data
        self.address = start + -start % _CACHE_LINE
        self.returned_at = 0


class _Lease:
    """The base object of an array and of all its views."""

    def __init__(self, block: _Block, shape: tuple[int, ...]) -> None:
        self.block, self.returns = block, _pool.returns
        self.__array_interface__ = {
            "version": 3,
            "typestr": "<f4",
            "shape": shape,
            "data": (block.address, False),
        }

    def __del__(self) -> None:
        self.returns.append(self.block)  # no lock: this can run at any point of any thread


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.returns: collections.deque[_Block] = collections.deque()
        self.idle: dict[int, list[_Block]] = collections.defaultdict(list)
        self.held = self.used = self.most_used = self.clock = 0

    def take(self, size: int) -> _Block:
        with self.lock:
            while self.returns:
                block = self.returns.popleft()
                block.returned_at = self.clock = self.clock + 1
                self.used -= block.size
                self.idle[block.size].append(block)
            # The block that came back last is the likeliest to be in the processor's cache.
            block = self.idle[size].pop() if self.idle[size] else self._grow(size)
            self.used += size
            self.most_used = max(self.most_used, self.used)
            return block

    def _grow(self, size: int) -> _Block:
        most_used = max(self.most_used, self.used + size)
        while self.held + size > most_used + min(2 * most_used, _SPARE):
            oldest = min(filter(None, self.idle.values()), key=lambda b: b[0].returned_at)
            self.held -= oldest.pop(0).size
        block = _Block(size)
        self.held += size
        return block


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    _lock = _pool.lock  # held across a fork, so that the child's pool is whole
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def empty(shape: tuple[int, ...]) -> np.ndarray:
    """An uninitialised, C-contiguous float32 array."""
    size = math.prod(shape)
    if size < _SMALL:
        return np.empty(shape, np.float32)
    step = 1 << (size.bit_length() - 5)  # near sizes share blocks, and waste at most a 16th
    return np.asarray(_Lease(_pool.take(size + -size % step), shape))
