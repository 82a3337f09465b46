"""Outputs, gradients and running statistics are those of Chainer's own functions in float64."""

import copy

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from cvfinetune import kernels

pytestmark = [
    pytest.mark.usefixtures("cpu_backend"),
    pytest.mark.filterwarnings("ignore:A batch with no more than one sample"),
]

MEMORY_ORDERS = {
    "contiguous": lambda a: a,
    "channels last": lambda a: np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1),
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[..., ::-1].copy()[..., ::-1],
    "every other": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
}
orders = st.sampled_from(list(MEMORY_ORDERS))
norm_modes = st.sampled_from([None, "train", "test", "frozen"])


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def random(shape, seed, order="contiguous"):
    return MEMORY_ORDERS[order](np.random.default_rng(seed).standard_normal(shape, np.float32))


def randomize(chain):
    for seed, param in enumerate(chain.params(), 10):
        param.array[...] = random(param.shape, seed) / np.sqrt(param[0].size)
    if (norm := getattr(chain, "norm", None)) is not None:
        norm.avg_mean[...] = random(norm.avg_mean.shape, 8)
        norm.avg_var[...] = 0.5 + random(norm.avg_var.shape, 9) ** 2
    chain.cleargrads()


def in_float64(chain):
    chain = copy.deepcopy(chain)
    for param in chain.params():
        param.array = param.array.astype(np.float64)
    if (norm := getattr(chain, "norm", None)) is not None:
        norm.avg_mean, norm.avg_var = (a.astype(np.float64) for a in (norm.avg_mean, norm.avg_var))
    return chain


def assert_close(actual, expected, name, floor=1.0):
    assert (type(actual), actual.dtype, actual.shape) == (np.ndarray, np.float32, expected.shape)
    tolerance = 3e-5 * max(np.abs(expected).max(), floor)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


def check_unit(
    shape,
    out_channels,
    geometry,
    mode=None,
    bias=False,
    residual=False,
    relu=False,
    order="contiguous",
    accelerated=False,
):
    chain = chainer.Chain()
    with chain.init_scope():
        chain.conv = L.Convolution2D(shape[1], out_channels, nobias=not bias, **geometry)
        chain.norm = L.BatchNormalization(out_channels, decay=0.7, eps=0.01) if mode else None
    randomize(chain)
    exact = in_float64(chain)

    x = chainer.Variable(random(shape, 0, order))
    exact_x = chainer.Variable(x.array.astype(np.float64))
    with chainer.using_config("train", mode == "train"):
        expected = exact.conv(exact_x)
        expected = exact.norm(expected) if mode else expected
    inputs, shortcut = [(x, exact_x)], None
    if residual:
        shortcut = chainer.Variable(random(expected.shape, 1, order))
        inputs.append((shortcut, chainer.Variable(shortcut.array.astype(np.float64))))
        expected += inputs[1][1]
    gy = random(expected.shape, 2, order)
    if relu:
        gy[np.abs(expected.array) < 1e-3] = 0  # rounding may land on either side of the kink
        expected = F.relu(expected)

    if mode == "frozen":
        kernels.freeze_statistics(chain.norm)
    with chainer.using_config("train", mode != "test"):
        if accelerated:
            y = kernels.accelerate(chain).conv(x)
            y = chain.norm(y) if mode else y
        else:
            y = kernels.conv_unit(x, chain.conv, chain.norm, residual=shortcut, relu=relu)
    assert type(y.creator).__module__.startswith("cvfinetune"), "the links were called"
    assert_close(y.array, expected.array, "y")

    untouched = gy.copy()
    y.grad, expected.grad = gy, gy.astype(np.float64)
    if residual:  # as in a residual block, x has a gradient from elsewhere already
        x.grad = random(shape, 3, order)
        exact_x.grad = x.grad.astype(np.float64)
    y.backward()
    expected.backward()
    assert np.array_equal(gy, untouched)
    for ours, theirs in inputs:
        assert_close(ours.grad, theirs.grad, "input")
    for (path, ours), theirs in zip(chain.namedparams(), exact.params(), strict=True):
        # Each is a sum over the pixels, which may cancel to nothing.
        assert_close(ours.grad, theirs.grad, path, floor=np.sqrt(gy[:, 0].size))
        assert ours.grad.flags.c_contiguous
    if mode:
        assert_close(chain.norm.avg_mean, exact.norm.avg_mean, "mean")
        assert_close(chain.norm.avg_var, exact.norm.avg_var, "variance")


@st.composite
def convolutions(draw):
    ksize, stride = draw(pairs(1, 5)), draw(pairs(1, 3))
    dilate = draw(st.sampled_from([(1, 1), (1, 1), (2, 2), (1, 3)]))
    groups = draw(st.sampled_from([1, 1, 1, 2, 8]))
    channels = st.sampled_from([1, 3, 8, 17, 40] if groups == 1 else [1, 3, 8])
    pad = tuple(draw(st.integers(0, k - 1)) for k in ksize)
    size = [
        max((k - 1) * d + 1 - 2 * p, 1) + draw(st.integers(0, 11))
        for k, d, p in zip(ksize, dilate, pad, strict=True)
    ]
    shape = (draw(st.integers(1, 3)), groups * draw(channels), *size)
    geometry = {"ksize": ksize, "stride": stride, "pad": pad, "dilate": dilate, "groups": groups}
    return shape, groups * draw(channels), geometry


@seeded(200)
@given(convolutions(), norm_modes, st.booleans(), st.booleans(), st.booleans(), orders)
@example(((2, 3, 33, 30), 64, {"ksize": 7, "stride": 2, "pad": 3}), "train", 1, 0, True, "fortran")
@example(((9, 64, 57, 55), 8, {"ksize": 3, "stride": 2, "pad": 1}), None, 0, 1, True, "contiguous")
@example(((2, 256, 5, 6), 512, {"ksize": 1, "stride": 2}), "train", 0, 0, False, "contiguous")
def test_any_convolution(case, mode, bias, residual, relu, order):
    check_unit(*case, mode, bias, residual, relu, order)


@seeded(40)
@given(st.integers(1, 3), pairs(1, 70), pairs(1, 9), st.integers(1, 2), norm_modes, st.booleans())
@example(2, (512, 1024), (3, 4), 1, "train", True)
def test_pointwise_convolution(n, channels, size, stride, mode, residual):
    geometry = {"ksize": 1, "stride": stride}
    check_unit((n, channels[0], *size), channels[1], geometry, mode, False, residual, relu=True)


@seeded(50)
@given(st.integers(1, 4), pairs(32, 50), pairs(1, 30), norm_modes, st.booleans(), st.booleans())
@example(5, (32, 32), (120, 175), "train", False, True)  # in several parts, the last one smaller
@example(3, (512, 32), (7, 7), "test", True, True)
@example(8, (32, 32), (29, 1), None, True, False)
def test_wide_3x3_convolution(n, channels, size, mode, residual, relu):
    geometry = {"ksize": 3, "pad": 1}
    check_unit((n, channels[0], *size), channels[1], geometry, mode, n % 2, residual, relu)


@seeded(30)
@given(st.sampled_from([2, 17, 24]), pairs(1, 15), pairs(3, 7), pairs(1, 3), st.booleans())
@example(24, (14, 14), (7, 7), (1, 1), True)
@example(17, (11, 12), (5, 5), (2, 2), False)
def test_depthwise_convolution(channels, size, ksize, stride, padded):
    pad = tuple(k // 2 * padded for k in ksize)
    assume(all(k <= n + 2 * p for n, k, p in zip(size, ksize, pad, strict=True)))
    geometry = {"ksize": ksize, "stride": stride, "pad": pad, "groups": channels}
    check_unit((2, channels, *size), channels, geometry, None, True, False, False)


@seeded(30)
@given(convolutions(), norm_modes, st.booleans(), orders)
def test_accelerated_links(case, mode, bias, order):
    check_unit(*case, mode, bias, order=order, accelerated=True)


@seeded(100)
@given(pairs(1, 19), pairs(1, 13), pairs(1, 4), pairs(1, 3), pairs(0, 2), st.booleans(), orders)
def test_max_pool(batch, size, ksize, stride, pad, cover_all, order):
    assume(all(p < k <= n + 2 * p for n, k, p in zip(size, ksize, pad, strict=True)))
    array = random((batch[0] % 3 + 1, batch[1], *size), 0, order)
    np.round(array, out=array)  # ties go to the first pixel
    x, stock_x = chainer.Variable(array), chainer.Variable(array.copy())
    y = kernels.max_pool(x, ksize, stride, pad, cover_all)
    expected = F.max_pooling_2d(stock_x, ksize, stride, pad, cover_all)
    np.testing.assert_array_equal(y.array, expected.array)
    y.grad = expected.grad = random(y.shape, 1, order)
    y.backward()
    expected.backward()
    assert_close(x.grad, stock_x.grad, "x")


@seeded(60)
@given(st.integers(1, 5), pairs(1, 40), st.sampled_from([(), (2, 3)]), st.booleans(), orders)
def test_linear(n, widths, image, bias, order):
    x = chainer.Variable(random((n, widths[0], *image), 0, order))
    link = L.Linear(x.size // n, widths[1], nobias=not bias)
    randomize(link)
    exact, exact_x = in_float64(link), chainer.Variable(x.array.astype(np.float64))
    y, expected = kernels.linear(x, link), exact(exact_x)
    assert type(y.creator).__module__.startswith("cvfinetune")
    assert_close(y.array, expected.array, "y")
    y.grad = random(y.shape, 1, order)
    expected.grad = y.grad.astype(np.float64)
    y.backward()
    expected.backward()
    for ours, theirs in zip([x, *link.params()], [exact_x, *exact.params()], strict=True):
        assert_close(ours.grad, theirs.grad, ours.name)


@pytest.mark.parametrize("order", MEMORY_ORDERS)
def test_global_average_pool(order):
    x = chainer.Variable(random((2, 5, 3, 4), 0, order))
    y = kernels.global_average_pool(x)
    assert_close(y.array, x.array.mean(axis=(2, 3), dtype=np.float64), "y")
    F.sum(y).backward()
    assert_close(x.grad, np.full(x.shape, 1 / 12), "x")


@pytest.mark.parametrize("name", kernels.ACTIVATIONS)
def test_activations(name):
    array = np.concatenate([4 * random((2, 5, 70, 50), 0), 300 * random((1, 5, 70, 50), 1)])
    x, exact_x = chainer.Variable(array), chainer.Variable(array.astype(np.float64))
    y = kernels.activate(x, name)
    with kernels.using_backend("chainer"):
        expected = kernels.activate(exact_x, name)
    np.testing.assert_allclose(y.array, expected.array, rtol=3e-6, atol=3e-6)
    F.sum(y).backward()
    F.sum(expected).backward()
    assert_close(x.grad, exact_x.grad, "x")
