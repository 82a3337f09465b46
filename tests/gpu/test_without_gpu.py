"""What CuPy, NVRTC and cuDNN's wheel can tell without a GPU."""

import re
import subprocess
import sys
from ctypes import byref, c_char_p, c_double, c_float, c_int, c_size_t, c_void_p
from pathlib import Path

import pytest

from cvfinetune.kernels._protocol import Refused, Window

pytest.importorskip("cupy", reason="needs the cuda12 or cuda13 extra, but no GPU")

from cvfinetune.kernels.cudnn import _library

pytestmark = pytest.mark.usefixtures("header")


def c_type(declaration, header):
    name = declaration.removeprefix("const ").split()[0]
    if (
        "*" in declaration
        or name == "cudaStream_t"
        or re.search(rf"typedef struct \w+ \*{name} ?;", header)
    ):
        return c_char_p if name == "char" else c_void_p
    if re.search(rf"typedef enum \{{[^}}]*\}} {name} ?;", header):
        return c_int
    return {"int": c_int, "size_t": c_size_t, "double": c_double, "float": c_float}[name]


@pytest.mark.parametrize("name", _library.SIGNATURES)
def test_signatures(header, name):
    result, arguments = re.search(rf"(\w+ \*?) ?cudnn{name}\( ?(.*?)\)", header).groups()
    declared = [c_type(text, header) for text in arguments.split(", ") if text != "void"]
    function = getattr(_library.library(), f"cudnn{name}")
    assert (function.restype, list(function.argtypes)) == (c_type(result, header), declared)


def test_constants(header):
    ours = {name: value for name, value in vars(_library).items() if type(value) is int}
    assert len(ours) >= 13
    assert ours == {name: int(re.search(rf"CUDNN_{name} = (\d+)", header)[1]) for name in ours}


@pytest.mark.parametrize("direction", ["Fwd", "BwdData", "BwdFilter"])
def test_performance_structure(header, direction):
    body = re.search(rf"cudnnConvolution{direction}AlgoPerfStruct \{{ ([^}}]*); \}}", header)[1]
    fields = [re.fullmatch(r"(\w+) (\w+)(?:\[(\d)\])?", text).groups() for text in body.split("; ")]
    assert list(_library.Performance._fields_) == [
        (name, c_type(kind, header) * int(n) if n else c_type(kind, header))
        for kind, name, n in fields
    ]


def read_back(function, count, *descriptors):
    values = [c_int() for _ in range(count)]
    assert (
        getattr(_library.library(), f"cudnnGet{function}")(*descriptors, *map(byref, values)) == 0
    )
    return tuple(value.value for value in values)


@pytest.mark.parametrize(("dtype", "code"), [("float32", 0), ("float16", 2)])
def test_cudnn_reads_the_descriptors_as_they_are_meant(dtype, code):
    window = Window((3, 5), stride=(2, 3), pad=(1, 4), dilate=(2, 1), groups=2)
    x, w = _library.tensor((7, 6, 20, 31), dtype), _library.filters((8, 3, 3, 5), dtype)
    strides = (20 * 31 * 6, 1, 31 * 6, 6)
    assert read_back("Tensor4dDescriptor", 9, x) == (code, 7, 6, 20, 31, *strides)
    assert read_back("Filter4dDescriptor", 6, w) == (code, _library.TENSOR_NHWC, 8, 3, 3, 5)
    moves = _library.convolution(window, dtype, tf32=False)
    size = window.output_size((7, 6, 20, 31))
    assert read_back("Convolution2dForwardOutputDim", 4, moves, x, w) == (7, 8, *size)

    derived, mode = _library.create("TensorDescriptor"), _library.BATCHNORM_SPATIAL_PERSISTENT
    _library.call("DeriveBNTensorDescriptor", derived, x, mode)
    ours = _library.tensor((1, 6, 1, 1), "float32", _library.TENSOR_NCHW)
    assert read_back("Tensor4dDescriptor", 9, ours) == read_back("Tensor4dDescriptor", 9, derived)


def test_errors_are_told_apart():
    with pytest.raises(Refused, match="32 bits"):
        _library.tensor((2048, 64, 128, 128), "float16")
    with pytest.raises(RuntimeError, match="CUDNN_STATUS_BAD_PARAM") as caught:
        _library.convolution(Window((1, 1), (0, 0), (0, 0)), "float32", tf32=False)
    assert not isinstance(caught.value, Refused)


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in for CUDA is for Linux")
def test_dry_runs():
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.absent_gpu", "-q"]
    options = {"capture_output": True, "text": True, "cwd": Path(__file__).parents[2]}
    result = subprocess.run([*command, "tests/gpu/dry_runs.py"], check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
