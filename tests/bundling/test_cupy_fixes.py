"""The fixes for CuPy 14. Compiling a kernel needs CuPy but no GPU."""

import subprocess
import sys
import warnings
from pathlib import Path

import chainer
import numpy as np
import pytest


def test_cudnn_warning():
    code = """
import sys, warnings
from importlib.util import find_spec
from unittest.mock import MagicMock
if not find_spec("cupy"):
    cupy = MagicMock(__version__="14.0.0", ndarray=type("ndarray", (), {}))
    for name in "cupy cupy.cuda cupy._util cupyx cupyx.scipy.linalg cupyx.scipy.special".split():
        sys.modules[name] = cupy
warnings.filterwarnings("error", "cuDNN")
import chainer
chainer.backends.cuda.check_cuda_available()
print(chainer.backends.cuda.available, chainer.backends.cuda.cudnn_enabled)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"


def test_tensor_core_query():
    assert chainer.should_use_cudnn_tensor_core(np.float16) is False


@pytest.mark.gpu
def test_indexing_backward():
    cupy = pytest.importorskip("cupy")
    if not cupy.is_available():
        pytest.skip("needs a GPU")
    x = chainer.Variable(cupy.zeros(3, "f"))
    with warnings.catch_warnings(action="error", category=DeprecationWarning):
        chainer.functions.sum(x[[0, 0, 2]]).backward()
    assert x.grad.tolist() == [2, 0, 1]


@pytest.fixture
def compile_kernel():
    cupy = pytest.importorskip("cupy")
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import nvrtc

    own = Path(cupy.__file__).parent / "_core/include"
    cccl = [own / "cupy/_cccl" / part for part in ("libcudacxx", "thrust", "cub")]
    folders = [own, *cccl, find_nvidia_header_directory("cudart")]
    options = ("--std=c++17", *(f"-I{folder}" for folder in folders))

    def to_ptx(source):
        program = nvrtc.createProgram(source, "kernel.cu", (), ())
        nvrtc.compileProgram(program, options)
        return nvrtc.getPTX(program)

    return to_ptx


@pytest.mark.parametrize("name", ["_cupy_batched_pack_params", "_cupy_batched_unpack_params"])
def test_packing_kernels(compile_kernel, monkeypatch, name):
    from chainermn.communicators import _memory_utility

    monkeypatch.setattr(chainer.cuda, "raw", lambda source, name: source)
    assert name[1:].encode() in compile_kernel(getattr(_memory_utility, name)())


@pytest.mark.parametrize("name", ["_memcpy_gather", "_memcpy_scatter"])
def test_parallel_updater_kernels(compile_kernel, monkeypatch, name):
    from chainer.training.updaters import multiprocess_parallel_updater

    def as_source(inputs, outputs, body, name, loop_prep, preamble=""):
        arguments = "size_t *ptrs, char *dtypes, int *info, float *dst, float *array, int i"
        return f"""#include <cupy/carray.cuh>
            {preamble}
            extern "C" __global__ void {name}({arguments}) {{ {loop_prep} {body} }}"""

    monkeypatch.setattr(chainer.cuda, "elementwise", as_source)
    assert name.encode() in compile_kernel(getattr(multiprocess_parallel_updater, name)())
