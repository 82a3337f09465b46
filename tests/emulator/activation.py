"""Puts the emulator under CuPy when that is imported. Until then it costs a process nothing."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


def activate():
    if not is_active():
        sys.meta_path.insert(0, _Finder)


def is_active():
    """Whether the GPU of this process is the emulated one."""
    return _Finder in sys.meta_path


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "cupy" and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _Loader(name, spec.origin)
            return spec
        return None


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        from tests.emulator import wiring

        wiring.replace_cuda()
        super().exec_module(module)
        wiring.adapt(module)
