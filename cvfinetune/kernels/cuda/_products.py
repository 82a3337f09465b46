"""Matrix products. cuBLAS reads by columns, so it is asked for the transpose: b' a' = (a b)'."""

import functools
import threading
from ctypes import byref, c_float, c_int, c_int64, c_uint64, c_void_p
from typing import Any, NamedTuple

import cupy
import numpy as np

from cvfinetune.kernels._precision import arithmetic
from cvfinetune.kernels._protocol import Refused
from cvfinetune.kernels.cuda import _cublas as lt
from cvfinetune.kernels.cuda._c_library import ONE, ZERO
from cvfinetune.kernels.cuda._launch import ALIGNMENT, dense

_WORKSPACE_BYTES = 2**26


class _Operand(NamedTuple):
    """A matrix or a stack of them, as it lies in memory, and whether its transpose is meant."""

    shape: tuple[int, ...]
    dtype: str
    transposed: bool = False

    def layout(self) -> c_void_p:
        *stack, rows, columns = self.shape
        attributes: dict[int, Any] = {}
        if stack:
            attributes[lt.MATRIX_LAYOUT_BATCH_COUNT] = c_int(*stack)
            attributes[lt.MATRIX_LAYOUT_STRIDED_BATCH_OFFSET] = c_int64(rows * columns)
        dtype = lt.DATA_TYPES[self.dtype]
        return lt.create("MatrixLayout", dtype, columns, rows, columns, attributes=attributes)


class _Plan(NamedTuple):
    operation: c_void_p
    layouts: tuple[c_void_p, ...]  # of b, a and the result
    method: lt.Heuristic


@cupy.memoize(for_each_device=True)
def _handle() -> c_void_p:
    return lt.create("")


@functools.lru_cache(maxsize=4096)
def _plan(
    owner: tuple[int, int], a: _Operand, b: _Operand, out: _Operand, biased: bool, tf32: bool
) -> _Plan:
    """cuBLAS's first choice, which repeats to the bit. A plan serves one device and thread."""
    attributes = {
        lt.MATMUL_DESC_TRANSA: c_int(lt.OP_T if b.transposed else lt.OP_N),
        lt.MATMUL_DESC_TRANSB: c_int(lt.OP_T if a.transposed else lt.OP_N),
    }
    if biased:
        attributes[lt.MATMUL_DESC_EPILOGUE] = c_int(lt.EPILOGUE_BIAS)
    compute = lt.COMPUTE_32F_FAST_TF32 if tf32 else lt.COMPUTE_32F
    operation = lt.create("MatmulDesc", compute, lt.R_32F, attributes=attributes)
    aligned = range(lt.MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, lt.MATMUL_PREF_MIN_ALIGNMENT_D_BYTES + 1)
    limits: dict[int, Any] = dict.fromkeys(aligned, c_int(ALIGNMENT))
    limits[lt.MATMUL_PREF_MAX_WORKSPACE_BYTES] = c_uint64(_WORKSPACE_BYTES)
    limits[lt.MATMUL_PREF_REDUCTION_SCHEME_MASK] = c_int(lt.REDUCTION_SCHEME_COMPUTE_TYPE)
    preference = lt.create("MatmulPreference", attributes=limits)
    layouts, method, count = (b.layout(), a.layout(), out.layout()), lt.Heuristic(), c_int()
    results = 1, byref(method), byref(count)
    lt.call(
        "MatmulAlgoGetHeuristic", _handle(), operation, *layouts, layouts[2], preference, *results
    )
    if not count.value:
        raise Refused(f"cuBLAS has no product of the shapes {a.shape} and {b.shape}")
    return _Plan(operation, layouts, method)


def _stored(matrix: cupy.ndarray) -> tuple[cupy.ndarray, _Operand]:
    flipped = matrix.swapaxes(-1, -2)
    transposed = not matrix._c_contiguous and flipped._c_contiguous
    stored = dense(flipped if transposed else matrix)
    return stored, _Operand(stored.shape, stored.dtype.char, transposed)


def product(
    a: cupy.ndarray,
    b: cupy.ndarray,
    dtype: np.dtype,
    *,
    scale: float = 1.0,
    bias: cupy.ndarray = None,
    plus: cupy.ndarray = None,
    out: cupy.ndarray = None,
) -> cupy.ndarray:
    """scale * a @ b + bias + plus in `dtype`, for matrices or stacks. Sums are float32."""
    if out is None:
        out = cupy.empty((*a.shape[:-1], b.shape[-1]), dtype)
    (a, a_is), (b, b_is) = _stored(a), _stored(b)
    tf32 = arithmetic().precision == "tf32" and a.dtype == np.float32
    owner, out_is = (out.device.id, threading.get_ident()), _Operand(out.shape, out.dtype.char)
    operation, (b_layout, a_layout, out_layout), method = _plan(
        owner, a_is, b_is, out_is, bias is not None, tf32
    )
    bias, plus = dense(bias, dtype), dense(plus, dtype)
    if bias is not None:
        lt.set_attribute(
            "MatmulDesc", operation, lt.MATMUL_DESC_BIAS_POINTER, c_void_p(bias.data.ptr)
        )
    workspace = cupy.cuda.alloc(method.workspaceSize)
    lt.call(
        "Matmul",
        *(_handle(), operation, byref(c_float(scale))),
        *(b.data.ptr, b_layout, a.data.ptr, a_layout),
        *((ZERO, out.data.ptr) if plus is None else (ONE, plus.data.ptr)),
        *(out_layout, out.data.ptr, out_layout, method.algo),
        *(workspace.ptr, method.workspaceSize, cupy.cuda.get_current_stream().ptr),
    )
    return out
