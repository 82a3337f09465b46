"""What cuDNN and cuBLASLt have in common, seen through ctypes."""

import ctypes
from collections.abc import Mapping
from ctypes import byref, c_float
from typing import Any

ONE, ZERO = byref(c_float(1)), byref(c_float(0))  # also for float16 data

_TYPES: dict[str, Any] = {
    "i": ctypes.c_int,  # also an enum
    "l": ctypes.c_int64,
    "z": ctypes.c_size_t,
    "p": ctypes.c_void_p,
    "t": ctypes.c_char_p,
}


def load(path: str, prefix: str, signatures: Mapping[str, str]) -> ctypes.CDLL:
    """A signature has a letter of `_TYPES` for the result, and then one for each argument."""
    c = ctypes.CDLL(path)
    for name, signature in signatures.items():
        function = getattr(c, prefix + name)
        function.restype, *arguments = (_TYPES[letter] for letter in signature.replace(" ", ""))
        function.argtypes = arguments
    return c
