"""Lets the real CuPy and cuDNN back end run where there is no GPU. It is a plugin for pytest.

CuPy's calls into CUDA's runtime, driver, cuBLAS, cuRAND and NCCL do nothing, and every array
reads as zeros. So no number means anything. But CuPy still checks each argument, dtype, shape and
device, and writes each kernel's source, and cuDNN makes and checks the descriptors.
"""

import ctypes
import itertools
import re
import sys
import types
from ctypes import c_int, c_size_t, c_void_p, py_object
from unittest.mock import Mock

sources = {}  # of each kernel that was launched, with its options
cudnn_calls = []
refused = set()  # cuDNN functions that are to answer NOT_SUPPORTED
_kept = []
_DEVICE_TO_HOST = 2


def pytest_load_initial_conftests():
    """Before anything imports CuPy, whose modules bind each other's functions as they load."""
    from cupy_backends.cuda import libs
    from cupy_backends.cuda.api import driver, runtime

    addresses, libc = itertools.count(2**40, 2**32), ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = c_void_p, [c_size_t]
    card = {"name": b"No GPU", "totalGlobalMem": 2**33, "major": 9, "minor": 0}
    attributes = {10: 32, 75: 9, 76: 0}  # the warp size, and the compute capability
    build = driver.get_build_version()

    def copy(target, source, size, kind, *rest):
        if kind == _DEVICE_TO_HOST:
            ctypes.memset(target, 0, size)

    answers = {
        "getDeviceCount": lambda *_: 1,
        "getDeviceProperties": lambda *_: card,
        "deviceGetAttribute": lambda attribute, *_: attributes.get(attribute, 1024),
        "memGetInfo": lambda *_: (2**33, 2**33),
        "malloc": lambda *_: next(addresses),
        "hostAlloc": lambda size, *_: libc.malloc(size),
        "memcpy": copy,
        "memcpyAsync": copy,
        "streamCreateWithFlags": lambda *_: 1,
        "streamCreateWithPriority": lambda *_: 1,
        "eventQuery": lambda *_: 0,
        "funcGetAttribute": lambda *_: 1024,
        "_getCUDAMajorVersion": lambda *_: build // 1000,
        **dict.fromkeys(["runtimeGetVersion", "driverGetVersion"], lambda *_: build),
        **dict.fromkeys(["moduleLoadData", "moduleGetFunction", "streamCreate"], lambda *_: 1),
    }
    for module in (runtime, driver):
        _replace_exports(module, answers)
    for name in ("cublas", "curand"):
        setattr(libs, name, _stand_in_module(f"{libs.__name__}.{name}"))
    nccl = _stand_in_module("cupy.cuda.nccl")
    nccl.NcclCommunicator, nccl.get_build_version = Mock(), lambda: 23000
    nccl.get_version = nccl.get_build_version

    import cupy

    def remember(source, options=(), **kwargs):
        sources[source] = options, kwargs
        module = cupy.cuda.function.Module()
        module.load(b"")
        module._set_mapping({name: name for name in kwargs.get("name_expressions") or ()})
        return module

    _kept.append(cupy.cuda.compiler._compile_module_with_cache)
    cupy.cuda.compiler._compile_module_with_cache = remember
    _replace_cudnn()


def _replace_exports(module, answers):
    """Cython modules call each other through capsules, which are named by their C signature."""
    new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, ctypes.c_char_p, c_void_p)
    new_capsule = new_capsule(("PyCapsule_New", ctypes.pythonapi))
    for name, capsule in module.__pyx_capi__.items():
        signature = repr(capsule).split('"')[1].encode()
        parts = re.fullmatch(rb"(PyObject \*|int |intptr_t )\((.*)\)", signature)
        if not parts or name in ("check_status", "get_build_version"):
            continue
        is_object = parts[1] == b"PyObject *"
        answer = answers.get(name, (lambda *_: None) if is_object else (lambda *_: 0))
        kinds = [c_int if re.match(rb" ?int\b", a) else c_size_t for a in parts[2].split(b",")]
        function = ctypes.PYFUNCTYPE(py_object if is_object else c_size_t, *kinds)(answer)
        ctypes.pythonapi.Py_IncRef(py_object((function, signature)))  # CuPy frees memory at exit
        module.__pyx_capi__[name] = new_capsule(ctypes.cast(function, c_void_p), signature, None)
        setattr(module, name, answer)


def _stand_in_module(name):
    class Nothing(types.ModuleType):
        def __getattr__(self, key):
            if key.startswith("__"):
                raise AttributeError(key)
            if key.endswith("Error"):
                return RuntimeError
            return 0 if key.startswith(("CU", "NCCL")) else lambda *_: 1

    return sys.modules.setdefault(name, Nothing(name))


def _replace_cudnn():
    """Functions that need a handle still get their arguments through ctypes' conversions."""
    from cvfinetune.kernels.cudnn import _library

    def stand_in(name, real):
        def answer(*arguments):
            cudnn_calls.append((name, arguments))
            if name in refused:
                return _library.STATUS_NOT_SUPPORTED
            if "Algorithm" in name:
                count, results = arguments[-4:-2] if name.startswith("Find") else arguments[-2:]
                # As (algorithm, status, deterministic). The fastest is not the first guess.
                ranking = [(5, 3000, 1), (0, 0, 0), (1, 0, 1), (3, 0, 0)]
                ranking = ranking[::-1] if name.startswith("Find") else ranking
                c_int.from_address(count).value = len(ranking)
                results = (_library.Performance * len(ranking)).from_address(results)
                for result, values in zip(results, ranking, strict=True):
                    result.algo, result.status, result.determinism = values
            elif name.endswith("Size"):
                c_size_t.from_address(arguments[-1]).value = 4096
            return 0

        function = ctypes.CFUNCTYPE(real.restype, *real.argtypes)(answer)

        def counted(*arguments):  # ctypes lets surplus arguments pass
            assert len(arguments) == len(real.argtypes), name
            return function(*arguments)

        return counted

    c = _library.library()
    for name in _library.SIGNATURES:
        if not re.search("Descriptor|SetConvolution|GetVersion|GetErrorString", name):
            setattr(c, f"cudnn{name}", stand_in(name, getattr(c, f"cudnn{name}")))


def compile_kernels(wanted):
    """Has NVRTC make machine code of the launched kernels with such names, and returns those."""
    names = []
    for source, (options, kwargs) in sources.items():
        name = re.findall(r"__global__\s+void\s+(\w+)", source)[-1]
        if wanted(name):
            _kept[0](source, options, **kwargs)
            names.append(name)
    return names
