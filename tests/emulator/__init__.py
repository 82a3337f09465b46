"""A GPU made of the CPU, under the real CuPy. `make test-emulated` runs the tests on it.

CuPy's calls into CUDA are answered in Python, each kernel is compiled by g++, and NumPy stands in
for the libraries. This module is what tests use. It needs no CuPy.
"""

import sys

from tests.emulator.activation import is_active
from tests.emulator.observation import dry, trace

__all__ = ["compile_with_nvrtc", "dry", "is_active", "lagging", "refused", "trace"]

refused = set()  # functions that are to answer NOT_SUPPORTED, such as "cublasLtMatmul"


def lagging():
    """A context in which the device does nothing until the host waits for it.

    Till then events and streams are not ready, and copies neither read nor write pinned memory.
    """
    from tests.emulator import streams

    return streams.lagging()


def compile_with_nvrtc(wanted):
    """Has NVRTC compile the launched kernels for which `wanted(name)`, and returns their names."""
    kernels = sys.modules.get("tests.emulator.kernels")
    return kernels.compile_with_nvrtc(wanted) if kernels else []
