"""CUDA graphs: launches that are recorded once, and then repeated without Python."""

import gc
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import cupy

from cvfinetune.kernels._constants import constants_in_use

T = TypeVar("T")
_SPARE = 1.25  # a pool grows a little differently the second time


class Graph(Generic[T]):
    """Records what `work(*inputs)` launches, and runs none of it.

    `work` must have run once on such inputs, so that its kernels are compiled, its algorithms
    chosen and its constants uploaded. Each replay overwrites the arrays that it returned.
    """

    def __init__(self, work: Callable[..., T], inputs: Sequence[cupy.ndarray]) -> None:
        self._inputs = [cupy.empty_like(array) for array in inputs]
        # A pool that runs short frees its idle blocks, to which the graph would go on writing.
        blocks: list[cupy.cuda.MemoryPointer] = []

        def allocate(size: int) -> cupy.cuda.MemoryPointer:
            blocks.append(cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0))
            return blocks[-1]

        self._blocks, pool = blocks, cupy.cuda.MemoryPool(allocate)
        collects = gc.isenabled()
        gc.disable()  # freeing an earlier graph would end the recording
        try:
            with _recording_stream() as stream:
                stream.begin_capture()
                try:
                    with cupy.cuda.using_allocator(pool.malloc):
                        self._result = work(*self._inputs)
                finally:
                    self._graph = stream.end_capture()
        finally:
            if collects:
                gc.enable()
        self._constants = constants_in_use()  # their cache may drop them

    def replay(self, inputs: Sequence[cupy.ndarray]) -> T:
        for own, given in zip(self._inputs, inputs, strict=True):
            if own.strides == given.strides:
                own.data.copy_from_device_async(given.data, given.nbytes)
            else:
                own[...] = given
        self._graph.launch()
        return self._result


@cupy.memoize(for_each_device=True)
def _recording_stream() -> cupy.cuda.Stream:
    """The default stream cannot record. This one stays, since cuDNN's handle remembers it."""
    return cupy.cuda.Stream(non_blocking=True)


def has_room_for_graph(more_bytes: int) -> bool:
    """Whether all that steps have needed so far fits a second time, beside `more_bytes`.

    Short batches and validation still use CuPy's pool, so a graph must not take that memory.
    """
    pool, (free, _) = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()
    if limit := pool.get_limit():
        free = min(free, limit - pool.total_bytes())
    return free >= _SPARE * pool.total_bytes() + more_bytes
