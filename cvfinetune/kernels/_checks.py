"""Small cases of every unit, to hold a device and back end to Chainer's float64 on the CPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chainer
import chainer.links as L
import numpy as np

from cvfinetune import kernels
from cvfinetune.kernels import _half, _nodes

# The largest error of any output, gradient or statistic, over that array's largest value.
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "mixed": 1e-2}


class _Case(NamedTuple):
    shape: tuple[int, ...]
    links: Callable[[], list[chainer.Link]]
    run: Callable[..., chainer.Variable]
    train: bool = True


def _unit(shape: tuple[int, ...], *geometry: int, norm: bool = True, **more: int) -> _Case:
    def links() -> list[chainer.Link]:
        conv = L.Convolution2D(shape[1], *geometry, nobias=norm, **more)
        return [conv, L.BatchNormalization(geometry[0])] if norm else [conv]

    return _Case(shape, links, kernels.conv_unit)


def _with_residual(x: Any, *links: chainer.Link) -> chainer.Variable:
    x = _half.narrow(x)  # one variable then gets both gradients, as inside a ResNet
    return kernels.conv_unit(x, *links, residual=x)


def _accelerated(x: Any, conv: chainer.Link, norm: chainer.Link) -> chainer.Variable:
    return kernels.accelerate(norm)(kernels.accelerate(conv)(x))


def _block(width: int) -> Callable[[], list[chainer.Link]]:
    return lambda: [L.LayerNormalization(16), L.Linear(16, width, nobias=True), L.Linear(16, 16)]


_IMAGE, _TOKENS = (4, 32, 9, 7), (2, 5, 16)
_3X3 = _unit(_IMAGE, 32, 3, 1, 1)
CASES = {
    "7x7 stem": _unit((3, 3, 21, 18), 16, 7, 2, 3),
    "1x1 convolution": _unit(_IMAGE, 24, 1),
    "strided 3x3 convolution": _unit(_IMAGE, 16, 3, 2, 1),
    "grouped, dilated convolution": _unit(_IMAGE, 16, 3, 1, 2, dilate=2, groups=4),
    "convolution with bias": _unit(_IMAGE, 10, 3, norm=False),
    "residual unit": _3X3._replace(run=_with_residual),
    "residual unit with fixed statistics": _3X3._replace(run=_with_residual, train=False),
    "accelerated links": _unit(_IMAGE, 8, 1)._replace(run=_accelerated),
    "accelerated links in test mode": _unit(_IMAGE, 8, 1)._replace(run=_accelerated, train=False),
    "max pooling": _Case(_IMAGE, list, lambda x: kernels.max_pool(_half.narrow(x), 3, 2, 1)),
    "average pooling": _Case(_IMAGE, list, lambda x: kernels.global_average_pool(_half.narrow(x))),
    "linear": _Case((5, 40), lambda: [L.Linear(40, 7)], kernels.linear),
    "attention": _Case(_TOKENS, _block(48), functools.partial(kernels.attention_unit, heads=2)),
    "MLP": _Case(_TOKENS, _block(16), kernels.mlp_unit),
}


def compare(name: str, device: chainer.backend.Device, precision: str) -> tuple[float, bool]:
    """A case's error under the selected back end, and whether that back end computed any of it."""
    case, host = CASES[name], chainer.backend.CpuDevice()
    x, links = _operands(case, np.float32, device)
    exact_x, exact_links = _operands(case, np.float64, host)
    with chainer.using_config("train", case.train):
        with kernels.using_backend("chainer"), kernels.using_precision("fp32", np):
            exact = case.run(exact_x, *exact_links)
        with kernels.using_precision(precision, device.xp), _Watch() as watch:
            y = case.run(x, *links)
            # Where rounding put the two on different sides of a ReLU, no gradient goes in.
            same_side = (host.send(y.array) > 0) == (exact.array > 0)
            exact.grad = _random(np.random.default_rng(1), y.shape, exact.dtype) * same_side
            y.grad = device.send(exact.grad.astype(y.dtype))
            y.backward()
    exact.backward()
    pairs = zip(_results(y, x, links), _results(exact, exact_x, exact_links), strict=True)
    errors = [np.abs(host.send(ours) - right).max() / np.abs(right).max() for ours, right in pairs]
    return float(np.max(errors)), watch.saw_back_end  # np.max keeps a NaN


def _random(rng: np.random.Generator, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    return rng.standard_normal(shape).astype(np.float16).astype(dtype)  # exact in every precision


def _operands(case: _Case, dtype: type, device: Any) -> tuple[chainer.Variable, chainer.ChainList]:
    rng = np.random.default_rng(0)
    with chainer.using_config("dtype", dtype):
        links = chainer.ChainList(*case.links())
    for param in links.params():
        param.array[...] = _random(rng, param.shape, dtype) * param.array[0].size ** -0.5
    for norm in _norms(links):
        norm.avg_mean[...], norm.avg_var[...] = rng.uniform(0.5, 1.5, (2, len(norm.avg_mean)))
    links.cleargrads()
    return chainer.Variable(device.send(_random(rng, case.shape, dtype))), links.to_device(device)


def _norms(links: chainer.ChainList) -> list[chainer.Link]:
    return [link for link in links if isinstance(link, L.BatchNormalization)]


def _results(y: chainer.Variable, x: chainer.Variable, links: chainer.ChainList) -> list[Any]:
    statistics = [array for norm in _norms(links) for array in (norm.avg_mean, norm.avg_var)]
    return [y.array, x.grad, *(param.grad for param in links.params()), *statistics]


class _Watch(chainer.FunctionHook):
    saw_back_end = False

    def forward_postprocess(self, function: Any, in_data: Any) -> None:
        self.saw_back_end |= isinstance(function, _nodes._Node)
