"""Puts stand-ins in place of some functions of the libraries that are loaded through ctypes."""

import ctypes
import functools
import inspect
import threading
from collections.abc import Callable
from ctypes import c_int, c_void_p
from typing import NamedTuple

from tests import emulator
from tests.emulator import errors, observation

_real_function = ctypes.CDLL.__getitem__
_passed = threading.local()


class Status(Exception):
    """Raised by a stand-in, to return this status."""


class Function(NamedTuple):
    run: Callable  # takes the real library, then the C function's arguments
    not_supported: int  # the library's numbers for these statuses
    execution_failed: int


def intercept(functions):
    def find(library, name):
        real = _real_function(library, name)  # a name that the library lacks still fails
        return _StandIn(library, name, functions[name]) if name in functions else real

    ctypes.CDLL.__getitem__ = find


@functools.cache
def real(library, name):
    """A copy of its own, whose argtypes the product has not set."""
    return _real_function(library, name)


class _StandIn:
    def __init__(self, library, name, function):
        self.__name__, self._library, self._function = name, library, function
        self._count = len(inspect.signature(function.run).parameters) - 1
        self.restype, self.argtypes = c_int, None

    def __call__(self, *arguments):
        name, declared = self.__name__, tuple(self.argtypes or ())
        if not len(arguments) == len(declared) == self._count:  # ctypes lets a surplus pass
            counts = f"{len(declared)} argtypes and {len(arguments)} arguments"
            raise TypeError(f"{name} takes {self._count} arguments, but has {counts}")
        _converter(declared)(*arguments)
        values = _passed.values
        observation.note("library_calls", (name, values))
        if name in emulator.refused:
            return self._function.not_supported
        try:
            self._function.run(self._library, *(value or 0 for value in values))
        except Status as status:
            return status.args[0]
        except errors.CUDARuntimeError:
            return self._function.execution_failed
        return 0


@functools.cache
def _converter(argtypes):
    """A C function that leaves its arguments in `_passed`, with pointers as numbers or None."""
    plain = [c_void_p if issubclass(kind, ctypes._Pointer) else kind for kind in argtypes]
    receiver = ctypes.CFUNCTYPE(None, *plain)(lambda *values: setattr(_passed, "values", values))
    return ctypes.cast(receiver, ctypes.CFUNCTYPE(None, *argtypes))
