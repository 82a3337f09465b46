"""Device and pinned memory, which are mappings in this process, and the copies between them."""

import bisect
import collections
import ctypes
import mmap
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import NamedTuple

from cupy_backends.cuda.api import runtime

from tests.emulator import card, errors, observation, streams

NAN_BYTE = 0xFF  # in every floating-point type
_MAP_FIXED, _MAP_NORESERVE, _PROT_NONE = 0x10, 0x4000, 0
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
_mmap = ctypes.CFUNCTYPE(c_long, c_void_p, c_size_t, c_int, c_int, c_int, c_long)(
    ("mmap", ctypes.CDLL(None))
)


class _Block(NamedTuple):
    size: int
    kind: int
    device: int


_starts = []  # sorted; it only grows, since the garbage collector may free a block at any time
_blocks = {}
_used = collections.Counter()


def _map(size, kind):
    streams.forbid_in_strict_capture()
    device = card.current()
    start = _mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, _ANONYMOUS, -1, 0)
    if start == -1:
        raise errors.CUDARuntimeError(errors.OUT_OF_MEMORY)
    if not observation.is_dry:
        ctypes.memset(start, NAN_BYTE, size)
    bisect.insort(_starts, start)
    _blocks[start] = _Block(size, kind, device)
    _used[kind, device] += size
    return start


def _allocate(size):
    if size > _free_and_total()[0]:
        raise errors.CUDARuntimeError(errors.OUT_OF_MEMORY)
    return size and _map(size, runtime.memoryTypeDevice)


def _free(start):
    """The addresses are never used again, so whatever still uses them crashes."""
    if start:
        size, kind, device = _blocks.pop(start)
        _used[kind, device] -= size
        streams.when_idle(lambda: _mmap(start, size, _PROT_NONE, _ANONYMOUS | _MAP_FIXED, -1, 0))


def _free_and_total():
    return card.MEMORY - _used[runtime.memoryTypeDevice, card.current()], card.MEMORY


def _block_at(address):
    if index := bisect.bisect(_starts, address):
        start = _starts[index - 1]
        if (block := _blocks.get(start)) and address < start + block.size:
            return block
    return _Block(0, runtime.memoryTypeUnregistered, runtime.cudaInvalidDeviceId)


def _attributes(address):
    _, kind, device = _block_at(address)
    on_device = address if kind != runtime.memoryTypeUnregistered else 0
    on_host = address if kind != runtime.memoryTypeDevice else 0
    return runtime.PointerAttributes(device, on_device, on_host, kind)


def _copy(target, source, size, kind, stream=None):
    """Without a stream it is the blocking call."""
    kinds = _block_at(source).kind, _block_at(target).kind
    from_device, to_device = (kind == runtime.memoryTypeDevice for kind in kinds)
    blocks = stream is None or runtime.memoryTypeUnregistered in kinds
    stream, is_dry = stream or streams.LEGACY, observation.is_dry

    def copy():
        if not is_dry:
            ctypes.memmove(target, source, size)
        elif not to_device:
            ctypes.memset(target, 0, size)

    if from_device and to_device:
        streams.submit("memcpy", stream, copy)
    elif blocks:
        streams.wait_for_copy("memcpyHostToDevice" if to_device else "memcpyDeviceToHost", stream)
        copy()
    else:
        streams.submit_always(stream, copy)


def _copy_to_peer(target, target_device, source, source_device, size, stream=None):
    _copy(target, source, size, runtime.memcpyDeviceToDevice, stream)


def _fill(address, byte, size, stream=streams.LEGACY):
    streams.submit("memset", stream, lambda: ctypes.memset(address, byte, size))


API = {
    "malloc": _allocate,
    "hostAlloc": lambda size, flags: size and _map(size, runtime.memoryTypeHost),
    "free": _free,
    "freeHost": _free,
    "memGetInfo": _free_and_total,
    "pointerGetAttributes": _attributes,
    "pointerGetMemoryType": lambda address: _block_at(address).kind,
    "memcpy": _copy,
    "memcpyAsync": _copy,
    "memcpyPeer": _copy_to_peer,
    "memcpyPeerAsync": _copy_to_peer,
    "memset": _fill,
    "memsetAsync": _fill,
}
