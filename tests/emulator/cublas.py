"""Stands in for CuPy's binding of cuBLAS, as far as its products of real matrices use it."""

import functools

import numpy as np

from tests.emulator import arrays, streams

CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C = 0, 1, 2
CUBLAS_DEFAULT_MATH, CUBLAS_TENSOR_OP_MATH = 0, 1
CUBLAS_GEMM_DEFAULT, CUBLAS_GEMM_DEFAULT_TENSOR_OP = -1, 99
CUBLAS_COMPUTE_16F, CUBLAS_COMPUTE_16F_PEDANTIC = 64, 65
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_PEDANTIC = 68, 69
CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_64F_PEDANTIC = 70, 71
CUBLAS_COMPUTE_32F_FAST_16F, CUBLAS_COMPUTE_32F_FAST_16BF = 74, 75
CUBLAS_COMPUTE_32F_FAST_TF32 = 77
_FLOAT32, _FLOAT64, _FLOAT16 = arrays.DTYPES


class CUBLASError(RuntimeError):
    pass


def create():
    return 1


def destroy(handle):
    pass


def getVersion(handle):
    return 120000


def setMathMode(handle, mode):
    pass


def _stream():
    stream = streams.current()
    if streams.is_capturing(stream):
        raise NotImplementedError(
            "calling cuBLAS API during stream capture is currently unsupported"
        )
    return stream


def matrices(address, kind, rows, columns, leading, stride=0, count=1, transposed=False):
    """A batch of column-major matrices, each rows x columns once `transposed` is applied."""
    strides = (stride, leading, 1) if transposed else (stride, 1, leading)
    return arrays.at(address, arrays.DTYPES[kind], (count, rows, columns), strides)


def multiply(a, b, tf32):
    """In column-major order, as the result is stored."""
    return (arrays.factor(b, tf32).mT @ arrays.factor(a, tf32).mT).mT


def _factors(alpha, beta, kind, compute):
    in_half = compute in (_FLOAT16, CUBLAS_COMPUTE_16F, CUBLAS_COMPUTE_16F_PEDANTIC)
    dtype = "float64" if kind == _FLOAT64 else "float16" if in_half else "float32"
    return [float(arrays.at(address, dtype, ())) for address in (alpha, beta)]


def gemmStridedBatchedEx(
    handle, trans_a, trans_b, m, n, k, alpha,
    a, a_kind, lda, a_stride, b, b_kind, ldb, b_stride, beta, c, c_kind, ldc, c_stride,
    count, compute, algorithm,
):  # fmt: skip
    a = matrices(a, a_kind, m, k, lda, a_stride, count, trans_a)
    b = matrices(b, b_kind, k, n, ldb, b_stride, count, trans_b)
    c = matrices(c, c_kind, m, n, ldc, c_stride, count)
    factors, tf32 = _factors(alpha, beta, c_kind, compute), compute == CUBLAS_COMPUTE_32F_FAST_TF32
    work = arrays.quietly(lambda: arrays.store(c, multiply(a, b, tf32), *factors))
    streams.submit("cublasGemm", _stream(), work)


def gemmEx(
    handle, trans_a, trans_b, m, n, k, alpha, a, a_kind, lda, b, b_kind, ldb, beta, c, c_kind, ldc,
    compute=CUBLAS_COMPUTE_32F, algorithm=CUBLAS_GEMM_DEFAULT,
):  # fmt: skip
    gemmStridedBatchedEx(
        *(handle, trans_a, trans_b, m, n, k, alpha, a, a_kind, lda, 0, b, b_kind, ldb, 0),
        *(beta, c, c_kind, ldc, 0, 1, compute, algorithm),
    )


def _gemm(kind, handle, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    gemmEx(handle, trans_a, trans_b, m, n, k, alpha, a, kind, lda, b, kind, ldb, beta, c, kind, ldc)


def _gemm_batched(
    kind, handle, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, count
):
    """Here a, b and c are arrays of addresses."""
    factors = _factors(alpha, beta, kind, None)

    @arrays.quietly
    def work():
        lists = (arrays.at(address, np.intp, [count]).tolist() for address in (a, b, c))
        for one_a, one_b, one_c in zip(*lists, strict=True):
            left = matrices(one_a, kind, m, k, lda, transposed=trans_a)
            right = matrices(one_b, kind, k, n, ldb, transposed=trans_b)
            arrays.store(matrices(one_c, kind, m, n, ldc), left @ right, *factors)

    streams.submit("cublasGemm", _stream(), work)


sgemmEx = gemmEx
sgemm, dgemm = (functools.partial(_gemm, kind) for kind in (_FLOAT32, _FLOAT64))
sgemmBatched, dgemmBatched = (functools.partial(_gemm_batched, k) for k in (_FLOAT32, _FLOAT64))
