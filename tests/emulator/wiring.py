"""Connects CuPy to the emulator's modules."""

import sys

from cupy_backends.cuda import libs
from cupy_backends.cuda.api import driver, runtime

from tests.emulator import (
    card,
    cublas,
    cublas_lt,
    cudnn,
    curand,
    exports,
    kernels,
    libraries,
    memory,
    nccl,
    streams,
    thrust,
)


def replace_cuda():
    """Before CuPy's import, as its modules bind each other's functions while they load."""
    exports.replace([runtime, driver], card.API | memory.API | streams.API | kernels.API)
    for name, module in {"cublas": cublas, "curand": curand, "nccl": nccl}.items():
        sys.modules[f"{libs.__name__}.{name}"] = module
        setattr(libs, name, module)
    libraries.intercept(cudnn.API | cublas_lt.API)


def adapt(cupy):
    kernels.take_over(cupy.cuda.compiler)
    cupy.cuda.thrust.sort, cupy.cuda.thrust.argsort = thrust.sort, thrust.argsort
    # CUB is machine code for a card. Without it, CuPy generates kernels.
    cupy._core.set_reduction_accelerators([])
    cupy._core.set_routine_accelerators([])
