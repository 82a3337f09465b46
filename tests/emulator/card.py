"""The cards: how many there are, which is current, and what they say of themselves."""

import functools
import os
import threading

from cupy_backends.cuda.api import driver, runtime

from tests.emulator import errors

MEMORY = 16 * 2**30
MOST_THREADS = 1024
LARGEST_BLOCK = (1024, 1024, 64)
LARGEST_GRID = (2**31 - 1, 65535, 65535)
SHARED_MEMORY = 48 * 2**10
_thread = threading.local()


@functools.cache  # the driver also reads the environment once
def _visible():
    cards = [str(n) for n in range(int(os.environ.get("EMULATED_GPU_COUNT", "1")))]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(cards))
    return [int(n) for n in chosen.split(",") if n in cards]


def count():
    if not _visible():
        raise errors.CUDARuntimeError(errors.NO_DEVICE)
    return len(_visible())


def current():
    return _checked(getattr(_thread, "device", 0))


def select(device):
    _thread.device = _checked(device)


def _checked(device):
    if not 0 <= device < count():
        raise errors.CUDARuntimeError(errors.INVALID_DEVICE)
    return device


def properties(device):
    number = _visible()[_checked(device)]
    major, minor = map(int, os.environ.get("EMULATED_GPU_CAPABILITY", "9.0").split("."))
    return {
        "name": os.environ.get("EMULATED_GPU_NAME", "Emulated GPU").encode(),
        "uuid": bytes([number + 1] * 16),
        "major": major,
        "minor": minor,
        "totalGlobalMem": MEMORY,
        "multiProcessorCount": 2,
        "warpSize": 32,
        "maxThreadsPerBlock": MOST_THREADS,
        "maxThreadsPerMultiProcessor": 2048,
        "maxThreadsDim": LARGEST_BLOCK,
        "maxGridSize": LARGEST_GRID,
        "sharedMemPerBlock": SHARED_MEMORY,
        "regsPerBlock": 65536,
        "l2CacheSize": 2**22,
        "pciDomainID": 0,
        "pciBusID": number + 1,
        "pciDeviceID": 0,
    }


def attribute(number, device):
    card = properties(device)
    values = {
        "ComputeCapabilityMajor": card["major"],
        "ComputeCapabilityMinor": card["minor"],
        "MultiProcessorCount": card["multiProcessorCount"],
        "WarpSize": card["warpSize"],
        "MaxThreadsPerBlock": MOST_THREADS,
        "MaxThreadsPerMultiProcessor": card["maxThreadsPerMultiProcessor"],
        "MaxSharedMemoryPerBlock": SHARED_MEMORY,
        "MaxRegistersPerBlock": card["regsPerBlock"],
        "L2CacheSize": card["l2CacheSize"],
        "PciBusId": card["pciBusID"],
        "MemoryPoolsSupported": 0,
    }
    for axis, block, grid in zip("XYZ", LARGEST_BLOCK, LARGEST_GRID, strict=True):
        values |= {f"MaxBlockDim{axis}": block, f"MaxGridDim{axis}": grid}
    known = {getattr(runtime, f"cudaDevAttr{name}", None): value for name, value in values.items()}
    known |= {75: card["major"], 76: card["minor"]}  # CuPy has no public names for these
    if number not in known:
        raise errors.CUDARuntimeError(errors.INVALID_VALUE)  # Device.attributes leaves it out
    return known[number]


API = {
    "getDeviceCount": count,
    "getDevice": current,
    "setDevice": select,
    "getDeviceProperties": properties,
    "deviceGetAttribute": attribute,
    "deviceGetPCIBusId": lambda device: f"0000:{properties(device)['pciBusID']:02X}:00.0",
    "deviceCanAccessPeer": lambda device, peer: 0,
    "driverGetVersion": driver.get_build_version,
    "runtimeGetVersion": driver.get_build_version,
    "_getCUDAMajorVersion": lambda: driver.get_build_version() // 1000,
    "_ensure_context": current,
}
