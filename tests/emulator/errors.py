"""CUDA's error numbers, from driver_types.h. The driver's are the same."""

from cupy_backends.cuda.api.driver import CUDADriverError
from cupy_backends.cuda.api.runtime import CUDARuntimeError

__all__ = ["CUDADriverError", "CUDARuntimeError", "driver_error"]

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NO_DEVICE = 100
INVALID_DEVICE = 101
INVALID_HANDLE = 400
ILLEGAL_STATE = 401
NOT_READY = 600
CAPTURE_UNSUPPORTED = 900
CAPTURE_INVALIDATED = 901
CAPTURE_ISOLATION = 905
CAPTURE_IMPLICIT = 906
CAPTURED_EVENT = 907


def driver_error(status, detail):
    """Its own constructor asks the driver for the text, and there is no driver."""
    error = CUDADriverError.__new__(CUDADriverError)
    error.status, error.args = status, (f"{CUDARuntimeError(status)} ({detail})",)
    return error
