"""The transformer's units on the fast kernels, against plain Chainer in float64."""

import chainer
import chainer.links as L
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cvfinetune import kernels
from cvfinetune.kernels._backends import has_bfloat16

pytestmark = pytest.mark.usefixtures("cpu_backend")


class Block(chainer.Chain):
    def __init__(self, heads=2, size=4, scaled=True, gated=False, bias=True):
        super().__init__()
        width, self.heads, self.gated = heads * size, heads, gated
        with self.init_scope():
            self.norm1, self.norm2, self.norm3 = (L.LayerNormalization(width) for _ in range(3))
            self.qkv = L.Linear(width, 3 * width, nobias=not bias)
            self.out = L.Linear(width, width, nobias=not bias)
            self.up, self.down = L.Linear(width, 14), L.Linear(7 if gated else 14, width)
            self.scale = chainer.Parameter(1, width) if scaled else None
        rng = np.random.default_rng(0)
        for param in self.params():
            param.array[...] = rng.normal(0, param.shape[-1] ** -0.25, param.shape)

    def forward(self, x):
        x = kernels.attention_unit(x, self.norm1, self.qkv, self.out, self.heads, self.scale)
        x = kernels.mlp_unit(x, self.norm2, self.up, self.down, self.scale, gated=self.gated)
        return kernels.layer_norm(x, self.norm3)


def tokens(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def results(block, x, backend):
    x = chainer.Variable(x)
    block.cleargrads()
    with kernels.using_backend(backend):
        y = block(x)
    y.grad = np.asfortranarray(tokens(*y.shape)[::-1].astype(y.dtype))
    y.backward()
    return {"y": y.array, "x": x.grad} | {path: p.grad for path, p in block.namedparams()}


class Names(chainer.FunctionHook):
    def __init__(self):
        self.seen = set()

    def forward_preprocess(self, function, in_data):
        self.seen.add(type(function).__name__)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 3), st.integers(4, 17)),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    strided=st.booleans(),
)
@example(shape=(2, 257, 6, 64), switches=(True, False, True), strided=False)
def test_results_and_gradients_agree(cpu_backend, shape, switches, strided):
    n, length, heads, size = shape
    x = tokens(n, length, heads * size)
    block = Block(heads, size, *switches)
    ours = results(block, np.asfortranarray(x) if strided else x, cpu_backend)
    with chainer.no_backprop_mode(), kernels.fixed_weights():
        np.testing.assert_allclose(block(x).array, ours["y"], atol=2e-4 * np.abs(ours["y"]).max())
    for param in block.params():
        param.array = param.array.astype(np.float64)
    for name, expected in results(block, x.astype(np.float64), "chainer").items():
        assert np.abs(ours[name] - expected).max() <= 2e-4 * np.abs(expected).max(), name


def test_stock_links_take_the_fast_path_and_hooked_ones_are_called():
    block, x = Block(), tokens(2, 5, 8)
    with Names() as names:
        expected = block(x).array
    assert not names.seen & {"LinearFunction", "LayerNormalization", "Softmax", "Erf"}

    called = []

    class Spy(chainer.LinkHook):
        def forward_preprocess(self, args):
            called.append(args.link.name)

    block.norm2.add_hook(Spy())
    block.out.add_hook(Spy())
    np.testing.assert_allclose(block(x).array, expected, atol=1e-5)
    assert called == ["out", "norm2"]


@pytest.mark.parametrize("by_links", [False, True])
def test_a_frozen_block_keeps_no_graph(cpu_backend, by_links):
    block = Block()
    for param in block.params():
        param._requires_grad = param.node._requires_grad = False
    with kernels.using_backend("chainer" if by_links else cpu_backend):
        assert block(tokens(2, 5, 8)).creator is None


def test_scaled_weights_are_kept_only_while_weights_are_fixed():
    block, x = Block(), tokens(2, 5, 8)
    with chainer.no_backprop_mode():
        with kernels.fixed_weights():
            before = block(x).array
            np.testing.assert_array_equal(block(x).array, before)
        block.scale.array *= 3
        after = block(x).array
    assert np.abs(after - before).max() > 0.01


def test_nan_is_not_hidden():
    block = Block()
    block.qkv.W.array[0, 0] = np.nan
    assert np.isnan(block(tokens(1, 5, 8)).array).all()


def test_tokens_of_another_width_are_refused():
    with pytest.raises(ValueError, match="broadcast"):
        Block()(tokens(2, 5, 9))


@pytest.mark.parametrize("shape", [(2, 257, 6, 64), (1, 1, 1, 5), (3, 7, 2, 9)])
def test_bfloat16_rounds_only_a_little(cpu_backend, shape):
    n, length, heads, size = shape
    block, x = Block(heads, size), tokens(n, length, heads * size)
    for param in block.params():
        param.array *= 0.3  # or attention is all but one-hot, and rounding picks the winner
    exact = results(block, x, cpu_backend)
    with kernels.using_precision("bf16", np):
        rounded = results(block, x, cpu_backend)
    assert np.array_equal(rounded["y"], exact["y"]) != has_bfloat16(np)
    for name, expected in exact.items():
        np.testing.assert_allclose(rounded[name], expected, atol=0.04 * np.abs(expected).max())
