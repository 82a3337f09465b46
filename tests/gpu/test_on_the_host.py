"""The cuDNN back end's own arithmetic, in float32 on NumPy arrays and without a GPU.

Its kernels are compiled for the host. In place of cuDNN's, Chainer's functions compute what the
header says: they find each argument by its name there, and each array through its real descriptor.
"""

import ctypes
import functools
import re
import shutil
import subprocess
from types import SimpleNamespace

import chainer.functions as F
import numpy as np
import pytest
from chainer.backend import CpuDevice
from chainer.functions.connection.convolution_2d import Convolution2DFunction, Convolution2DGradW

from cvfinetune.kernels import _backends, _checks

cupy = pytest.importorskip("cupy", reason="needs the cuda12 or cuda13 extra, but no GPU")

from cvfinetune.kernels import cudnn  # noqa: E402
from cvfinetune.kernels.cudnn import _arrays, _convolution, _library, _normalization  # noqa: E402

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


class Addressed(np.ndarray):
    data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data))
    device = SimpleNamespace(id=-1)


def as_type(value, kind):
    if type(value) is tuple:
        return tuple(as_type(item, kind) for item in value)
    return value.view(kind) if isinstance(value, np.ndarray) else value


def host_kernel(kernel, folder):
    names = [parameter.name for parameter in (*kernel.in_params, *kernel.out_params)]
    row = "".join(f"float &{name} = *rows++;" for name in names)
    code = f'using T = float; extern "C" void run(T *rows, int n) {{ while (n--) {{ {row}'
    path = folder / f"{len(list(folder.iterdir()))}.so"
    command = ["g++", "-shared", "-xc++", "-", "-o", path]
    subprocess.run(command, input=f"{code}{kernel.operation}; }} }}", text=True, check=True)
    run = ctypes.CDLL(path).run

    def launch(*arrays):
        arrays = (*arrays, np.empty_like(arrays[0]))[: len(names)]
        rows = np.stack(np.broadcast_arrays(*arrays), axis=-1).astype("f", order="C")
        run(rows.ctypes, arrays[-1].size)
        arrays[-1][...] = rows[..., -1]
        return arrays[-1]

    return launch


def read_back(function, count, descriptor):
    values = np.zeros((count, 1), np.int32)
    getattr(_library.library(), f"cudnnGet{function}")(descriptor, *(v.ctypes for v in values))
    return values.ravel().tolist()


def array_at(address, descriptor, is_filter=False):
    if is_filter:
        _, order, *shape = read_back("Filter4dDescriptor", 6, descriptor)
        assert order == _library.TENSOR_NHWC
        strides = [np.prod(shape[1:]), 1, shape[1] * shape[3], shape[1]]
    else:
        shape, strides = np.split(np.array(read_back("Tensor4dDescriptor", 9, descriptor)[1:]), 2)
    memory = (ctypes.c_float * np.prod(shape)).from_address(address)
    return np.ndarray(shape, "f", memory, strides=[4 * stride for stride in strides])


def convolution(given):
    numbers = read_back("Convolution2dDescriptor", 8, given["convDesc"])
    pad, stride, dilate = (tuple(numbers[n : n + 2]) for n in (0, 2, 4))
    (groups,) = read_back("ConvolutionGroupCount", 1, given["convDesc"])
    how = {"stride": stride, "pad": pad, "dilate": dilate, "groups": groups}
    names = {"x", "w", "y", "dx", "dw", "dy"} & given.keys()
    a = {name: array_at(given[name], given[f"{name}Desc"], "w" in name) for name in names}
    if "y" in a:
        a["y"][...] = F.convolution_2d(a["x"], a["w"], **how).array
    elif "dx" in a:
        a["dx"][...] = F.deconvolution_2d(a["dy"], a["w"], outsize=a["dx"].shape[2:], **how).array
    else:
        forward = Convolution2DFunction(**how)
        forward.apply((a["x"], a["dw"]))
        gradient = Convolution2DGradW(forward, a["dw"].shape, a["dw"].dtype, None)
        a["dw"][...] = gradient.apply((a["x"], a["dy"]))[0].array


def normalization(given):
    def image(name):
        return array_at(given[f"{name}Data"], given[f"{name}Desc"])

    def vector(name):
        descriptor = given.get("dBnScaleBiasDesc") or given["bnScaleBiasMeanVarDesc"]
        return array_at(given[name], descriptor)

    def mean(values):
        return values.mean((0, 2, 3), keepdims=True)

    x = image("x")
    if "dyData" not in given:
        centre, inverse_std = vector("resultSaveMean"), vector("resultSaveInvVariance")
        centre[...] = mean(x)
        inverse_std[...] = (mean((x - centre) ** 2) + given["epsilon"]) ** -0.5
        image("y")[...] = (x - centre) * inverse_std * vector("bnScale") + vector("bnBias")
        return
    dy, inverse_std, count = image("dy"), vector("savedInvVariance"), x[:, 0].size
    unit = (x - vector("savedMean")) * inverse_std
    vector("dBnScaleData")[...] = mean(dy * unit) * count
    vector("dBnBiasData")[...] = mean(dy) * count
    image("dx")[...] = (
        vector("bnScaleData") * inverse_std * (dy - mean(dy) - unit * mean(dy * unit))
    )


class OnTheHost:
    def covers(self, operation, *arrays):
        return operation in ("convolve", "normalize")

    def __getattr__(self, name):
        function = getattr(cudnn, name)
        return lambda *args: as_type(function(*as_type(args, Addressed)), np.ndarray)


@pytest.fixture(scope="module")
def on_the_host(header, tmp_path_factory):
    folder, real_call = tmp_path_factory.mktemp("kernels"), _library.call

    def call(function, *arguments):
        declared = re.search(rf"cudnn{function}\((.*?)\)", header)[1]
        given = dict(zip(re.findall(r"(\w+)(?:,|$)", declared), arguments, strict=True))
        if "handle" not in given:
            real_call(function, *arguments)
        elif "returnedAlgoCount" in given:
            given["returnedAlgoCount"]._obj.value = 1
        elif "sizeInBytes" not in given:
            factors = {k: v._obj.value for k, v in given.items() if k.startswith(("alpha", "beta"))}
            assert factors == {name: name.startswith("alpha") for name in factors}
            (convolution if "convDesc" in given else normalization)(given)

    def empty(shape, dtype):
        return np.full(shape, 99, dtype).view(Addressed)

    def dense(array):
        return array.copy(order="C")

    arrays = SimpleNamespace(empty=empty, empty_like=np.empty_like, ascontiguousarray=dense)
    arrays.ElementwiseKernel = lambda *parts: host_kernel(cupy.ElementwiseKernel(*parts), folder)
    finishing = functools.cache(_arrays._finishing_kernel.__wrapped__)
    with pytest.MonkeyPatch.context() as patch:
        for module in (_library, _convolution, _normalization):
            patch.setattr(module, "call", call)
        for module in (_convolution, _normalization):
            patch.setattr(module, "handle", lambda: None)
        for module, name in ((_arrays, "_relu_gradient"), (_normalization, "_variance")):
            patch.setattr(module, name, host_kernel(getattr(module, name), folder))
            patch.setattr(module, "cupy", arrays)
        patch.setattr(_arrays, "_finishing_kernel", finishing)
        patch.setattr(_backends, "_load", lambda name: OnTheHost())
        yield


@pytest.mark.usefixtures("on_the_host")
@pytest.mark.parametrize("name", list(_checks.CASES)[:9])
def test_outputs_gradients_and_statistics(name):
    error, on_back_end = _checks.compare(name, CpuDevice(), "fp32")
    assert on_back_end
    assert error < 1e-5
