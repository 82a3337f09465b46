"""Kernels: CUDA source is compiled for the CPU at its first launch, and run thread by thread."""

import ctypes
import functools
import re
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import NamedTuple

from tests.emulator import card, compiler, errors, observation, streams

_MOST_ARGUMENT_BYTES = 4096
_FOR_ALL = ("-fwhole-program", "-fvisibility=hidden", "-include", "device.h")
# CuPy's kernels are many and simple. Raw ones are few, and may load misaligned vectors.
_FOR_GENERATED = ("-O1", "-fpermissive")
_FOR_RAW = ("-O2", "-fsanitize=alignment")
_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+(?:__align__\(\w+\))?([\w\s:<>]+?)(\w+)\[\];")


class _Module(NamedTuple):
    source: str
    options: tuple
    settings: dict  # the other arguments for CuPy's compiler


_modules, _kernels = [None], [None]  # a handle is an index, and 0 is none
_launched = {}  # as an ordered set
_real_compile = []  # CuPy's function, once it has been replaced


@functools.cache
def _scheduler():
    source = Path(__file__).with_name("scheduler.cpp").read_text()
    # A PyDLL keeps the GIL, so that only one kernel at a time uses the scheduler's variables.
    library = ctypes.PyDLL(compiler.build(source, "-O2"), ctypes.RTLD_GLOBAL)
    library.launch.argtypes = c_void_p, c_void_p, c_void_p, c_int, c_size_t
    library.reason.restype = c_char_p
    return library


def _cupy_flags():
    import cupy

    # The version keeps the cache from answering with what other headers made.
    return f"-I{Path(cupy.__file__).parent}/_core/include", f"-DEMULATOR_CUPY={cupy.__version__}"


class _Kernel:
    def __init__(self, module, name):
        self.module, self.name = module, name
        source = module.source
        self.is_raw = not source.startswith("#include <cupy/")
        # One thread can do all the work of a loop that strides over the grid, and sooner.
        self.is_plain_loop = (
            not self.is_raw
            and "CUPY_FOR" in source
            and not re.search(r"(thread|block)Idx|(block|grid)Dim|__sync|__shfl", source)
        )

    @functools.cached_property
    def _compiled(self):
        _scheduler()  # the kernel's library links to it
        source = _DYNAMIC_SHARED.sub(
            r"\1 *\2 = (\1 *)emulator::dynamic_shared;", self.module.source
        )
        defines = [option for option in self.module.options if option.startswith("-D")]
        flags = *_FOR_ALL, *(_FOR_RAW if self.is_raw else _FOR_GENERATED), *_cupy_flags(), *defines
        try:
            path = compiler.build(f"{source}\nEMULATOR_EXPORT({self.name})\n", *flags)
        except compiler.CompileError as error:
            from cupy.cuda.compiler import CompileException

            raise CompileException(str(error), source, self.name, flags, "g++") from None
        library = ctypes.CDLL(path)
        sizes = (c_size_t * 256)()
        sizes = sizes[: library.emulator_argument_sizes(sizes)]
        if sum(sizes) > _MOST_ARGUMENT_BYTES:
            raise errors.driver_error(errors.INVALID_VALUE, f"{self.name}'s arguments are too big")
        # The compiler has dropped unused code, so what the library imports is what it may call.
        has_barriers = b"emulator_wait_for_" in path.read_bytes()
        return c_void_p.in_dll(library, "emulator_kernel"), sizes, has_barriers

    def bind(self, grid, block, shared_bytes, arguments, by_value):
        """A function that runs it."""
        kernel, sizes, has_barriers = self._compiled
        shape = (c_uint * 6)(*((1,) * 6 if self.is_plain_loop else (*grid, *block)))
        if by_value and sizes:
            addresses = (c_void_p * len(sizes)).from_address(arguments)
            arguments = (c_char_p * len(sizes))(*map(ctypes.string_at, addresses, sizes))

        def run():
            if status := _scheduler().launch(kernel, arguments, shape, has_barriers, shared_bytes):
                raise errors.driver_error(status, f"{self.name}: {_scheduler().reason().decode()}")

        return run


def _launch(handle, *settings):
    kernel, grid, block = _kernels[handle], settings[:3], settings[3:6]
    shared_bytes, stream, arguments, _ = settings[6:]
    limits = zip((*grid, *block), (*card.LARGEST_GRID, *card.LARGEST_BLOCK), strict=True)
    if (
        not all(0 < size <= limit for size, limit in limits)
        or block[0] * block[1] * block[2] > card.MOST_THREADS
        or shared_bytes > card.SHARED_MEMORY
    ):
        detail = f"{kernel.name}: grid {grid}, block {block}, {shared_bytes} shared bytes"
        raise errors.driver_error(errors.INVALID_VALUE, detail)
    _launched[kernel] = None
    by_value = streams.is_deferred(stream)
    run = (
        None if observation.is_dry else kernel.bind(grid, block, shared_bytes, arguments, by_value)
    )
    streams.submit(kernel.name, stream, run)


def _add(table, item):
    table.append(item)
    return len(table) - 1


def take_over(cupy_compiler):
    from cupy.cuda.function import Module

    def keep_source(source, options=(), **settings):
        module = Module()
        module.load(b"%d" % _add(_modules, _Module(source, options, settings)))
        module._set_mapping({name: name for name in settings.get("name_expressions") or ()})
        return module

    _real_compile.append(cupy_compiler._compile_module_with_cache)
    cupy_compiler._compile_module_with_cache = keep_source


def compile_with_nvrtc(wanted):
    chosen = [kernel for kernel in _launched if wanted(kernel.name)]
    for source, options, settings in (kernel.module for kernel in chosen):
        _real_compile[0](source, options, **settings | {"arch": "90"})
    return [kernel.name for kernel in chosen]


API = {
    "moduleLoadData": lambda image: int(image) if image.isdigit() else 0,  # or NVRTC's code
    "moduleUnload": lambda module: None,
    "moduleGetFunction": lambda module, name: _add(_kernels, _Kernel(_modules[module], name)),
    "funcGetAttribute": lambda attribute, kernel: card.MOST_THREADS if attribute == 0 else 0,
    "funcSetAttribute": lambda kernel, attribute, value: None,
    "launchKernel": _launch,
}
