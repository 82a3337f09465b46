"""Convolution and its gradients, each by an algorithm that is chosen once for its shapes."""

import contextlib
import functools
from collections.abc import Hashable
from ctypes import byref, c_int
from typing import Any

import cupy
import numpy as np

from cvfinetune.kernels._precision import Arithmetic, arithmetic
from cvfinetune.kernels._protocol import Refused, Window
from cvfinetune.kernels._verdicts import has_passed
from cvfinetune.kernels.cuda import _cudnn
from cvfinetune.kernels.cuda._arrays import empty_image, finish, native, pixels
from cvfinetune.kernels.cuda._c_library import ONE, ZERO
from cvfinetune.kernels.cuda._cudnn import DETERMINISTIC, Performance, call, handle
from cvfinetune.kernels.cuda._products import product

# A constant, since a limit that followed the free memory would make the bits depend on that.
_WORKSPACE_BYTES = 2**30
_MOST_ALGORITHMS = 16  # there are eight, each with and without tensor cores
_MOST_ROWS = 32 * 65535  # more could pass the limit of a grid in cuBLAS's kernels
_POINTWISE = Window((1, 1), (1, 1), (0, 0))
Shape = tuple[int, ...]

_timed: dict[Hashable, tuple[int, int]] = {}  # for a layer's pass: a batch size, and the fastest


class _Pass:
    """One direction of one convolution. cuDNN takes all three as (a, b, convolution, result)."""

    def __init__(
        self, direction: str, descriptors: tuple[Any, ...], deterministic: bool, layer: Hashable
    ) -> None:
        self._layer = layer, direction
        self._name, self._descriptors = f"Convolution{direction}", descriptors
        needs = {}  # the workspace of each usable algorithm, the most promising first
        for result in self._ranking(f"Get{self._name}Algorithm_v7", *descriptors):
            if result.determinism == DETERMINISTIC or not deterministic:
                # The ranking may hold for another math type. This answer is for ours.
                with contextlib.suppress(Refused):
                    query = f"Get{self._name}WorkspaceSize"
                    size = _cudnn.size_from(query, handle(), *descriptors, result.algo)
                    needs[result.algo] = size
        if not needs:
            raise Refused(f"cudnn{self._name} has no{' deterministic' * deterministic} algorithm")
        limit = max(_WORKSPACE_BYTES, min(needs.values()))
        self._needs = {algorithm: size for algorithm, size in needs.items() if size <= limit}
        self._algorithm = next(iter(self._needs))
        self._settled = deterministic or len(self._needs) == 1

    def __call__(self, a: cupy.ndarray, b: cupy.ndarray, result: cupy.ndarray) -> cupy.ndarray:
        a_is, b_is, convolution, result_is = self._descriptors
        inputs = a_is, a.data.ptr, b_is, b.data.ptr, convolution
        output = result_is, result.data.ptr
        if not self._settled:
            self._settled = True
            n_images = len(a if self._name == "ConvolutionForward" else b)
            timed_with, winner = _timed.get(self._layer, (0, None))
            if n_images <= timed_with and winner in self._needs:  # such as a short last batch
                self._algorithm = winner
            else:
                with contextlib.suppress(MemoryError, Refused):  # the most promising one stays
                    self._time(*inputs, *output)
                    _timed[self._layer] = n_images, self._algorithm
        space = cupy.empty(self._needs[self._algorithm], np.uint8)
        method = self._algorithm, space.data.ptr, space.size
        call(self._name, handle(), ONE, *inputs, *method, ZERO, *output)
        return result

    def _time(self, *operands: Any) -> None:
        space = cupy.empty(max(self._needs.values()), np.uint8)
        find = f"Find{self._name}AlgorithmEx"
        ranking = self._ranking(find, *operands, last=(space.data.ptr, space.size))
        usable = (result.algo for result in ranking if result.algo in self._needs)
        self._algorithm = next(usable, self._algorithm)

    @staticmethod
    def _ranking(function: str, *first: Any, last: tuple[int, ...] = ()) -> list[Performance]:
        results, count = (Performance * _MOST_ALGORITHMS)(), c_int()
        call(function, handle(), *first, len(results), byref(count), results, *last)
        return [result for result in results[: count.value] if result.status == 0]


@functools.lru_cache(maxsize=4096)
def _plan(
    device: int, x_shape: Shape, out_channels: int, dtype: str, window: Window, how: Arithmetic
) -> dict[str, _Pass] | str:
    """All three passes or the reason against one, since a gradient has no links to fall back on."""
    y_shape = (x_shape[0], out_channels, *window.output_size(x_shape))
    try:
        x, y = _cudnn.tensor(x_shape, dtype), _cudnn.tensor(y_shape, dtype)
        w = _cudnn.filters((out_channels, x_shape[1] // window.groups, *window.size), dtype)
        moves = _cudnn.convolution(window, dtype, how.precision == "tf32")
        operands = (x, w, moves, y), (w, y, moves, x), (x, y, moves, w)
        layer = device, x_shape[1:], out_channels, dtype, window, how
        return {
            direction: _Pass(direction, descriptors, how.deterministic, layer)
            for direction, descriptors in zip(_cudnn.DIRECTIONS, operands, strict=True)
        }
    except Refused as reason:
        return f"{reason}, for {dtype} images of shape {x_shape} and a filter of {window.size}"


def _pass(direction: str, x_shape: Shape, y: cupy.ndarray, window: Window) -> _Pass:
    plan = _plan(y.device.id, x_shape, y.shape[1], y.dtype.name, window, arithmetic())
    if isinstance(plan, str):
        raise Refused(plan)
    return plan[direction]


def _is_product(window: Window, image: cupy.ndarray) -> bool:
    """Over channels-last pixels, a 1x1 convolution is a matrix product."""
    fits = image.size // image.shape[1] <= _MOST_ROWS
    return window == _POINTWISE and fits and has_passed("products")


def filters(w: cupy.ndarray, dtype: np.dtype, kept: dict[Any, Any] | None) -> cupy.ndarray:
    kept = {} if kept is None else kept
    if dtype not in kept:
        kept[dtype] = native(w, dtype)
    return kept[dtype]


def convolve(
    x: cupy.ndarray,
    w: cupy.ndarray,
    b: cupy.ndarray | None,
    window: Window,
    residual: cupy.ndarray | None,
    relu: bool,
    kept: dict[Any, Any] | None,
) -> cupy.ndarray:
    y = empty_image((len(x), len(w), *window.output_size(x.shape)), x.dtype)
    if _is_product(window, x):
        product(pixels(x), pixels(w).T, y.dtype, out=pixels(y))
    else:
        _pass("Forward", x.shape, y, window)(x, w, y)
    return finish(y, b, residual, relu)


def convolve_input_gradient(
    gy: cupy.ndarray, w: cupy.ndarray, window: Window, x_shape: Shape, plus: cupy.ndarray | None
) -> cupy.ndarray:
    gx = empty_image(x_shape, gy.dtype)
    if _is_product(window, gy):
        earlier = None if plus is None else pixels(plus)
        product(pixels(gy), pixels(w), gx.dtype, plus=earlier, out=pixels(gx))
        return gx
    _pass("BackwardData", x_shape, gy, window)(w, gy, gx)
    return finish(gx, residual=plus)


def convolve_weight_gradient(gy: cupy.ndarray, x: cupy.ndarray, window: Window) -> cupy.ndarray:
    shape = (gy.shape[1], x.shape[1] // window.groups, *window.size)
    if _is_product(window, gy):
        return product(pixels(gy).T, pixels(x), np.dtype(np.float32)).reshape(shape)
    gw = empty_image(shape, x.dtype)
    _pass("BackwardFilter", x.shape, gy, window)(x, gy, gw)
    return gw.astype(np.float32, order="C")
