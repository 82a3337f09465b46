"""What the units promise besides their numbers."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

from cvfinetune import kernels
from cvfinetune.errors import UserError


@pytest.fixture(params=["chainer", "onednn", "numpy"])
def backend(request):
    if request.param == "onednn":
        request.getfixturevalue("onednn")
    with kernels.using_backend(request.param):
        yield


def images(seed=0):
    return np.random.default_rng(seed).standard_normal((4, 32, 14, 14), np.float32)


def unit(ksize=3, conv_class=L.Convolution2D):
    chain = chainer.Chain()
    with chain.init_scope():
        chain.conv = conv_class(32, 32, ksize, pad=ksize // 2)
        chain.norm = L.BatchNormalization(32)
    chain.conv.W.array[...] = np.random.default_rng(1).normal(0, 0.1, chain.conv.W.shape)
    chain.cleargrads()
    return chain


def run(chain, x, **options):
    return kernels.conv_unit(x, chain.conv, chain.norm, **options)


def infer(chain, x):
    with chainer.using_config("train", False), chainer.no_backprop_mode():
        return run(chain, x).array


def assert_as_links(chain, x):
    with chainer.using_config("train", False):
        expected = F.relu(chain.norm(chain.conv(x))).array
    np.testing.assert_allclose(infer(chain, x), expected, atol=2e-4)


def is_fast(y):
    return type(y.creator).__module__.startswith("cvfinetune")


def freeze(*params):
    for param in params:
        param._requires_grad = param.node._requires_grad = False


@pytest.mark.usefixtures("backend")
class TestOnEveryBackend:
    def test_links_are_read_at_each_call(self):
        chain = unit()
        assert_as_links(chain, images())
        chain.conv.W.array[...] *= -2
        chain.norm.avg_mean[...] = 0.5
        assert_as_links(chain, images())
        chain.conv.stride, chain.conv.pad, chain.norm.eps = (2, 1), 0, 0.3
        chain.conv.b.array[...] = 1
        assert_as_links(chain, images())
        chain.conv.b = None
        assert_as_links(chain, images())

    def test_fixed_weights_change_no_bit_and_end_with_their_block(self):
        chain, batches = unit(), [images(), images(1)[:1, :, :5], images(2)]
        expected = [infer(chain, x) for x in batches]
        with kernels.fixed_weights():
            for x, y in zip(batches, expected, strict=True):
                np.testing.assert_array_equal(infer(chain, x), y)
        chain.conv.W.array[...] *= -1
        with kernels.fixed_weights():
            assert_as_links(chain, images())

    def test_gradients_flow_inside_fixed_weights(self):
        chain = unit()
        with kernels.fixed_weights(), chainer.using_config("train", False):
            infer(chain, images())
            F.sum(run(chain, images())).backward()
        assert all(param.grad.any() for param in chain.params())

    def test_links_without_sizes_are_initialised(self):
        conv, norm = L.Convolution2D(8, 3), L.BatchNormalization(axis=(0, 2, 3))
        head = L.Linear(5)
        assert kernels.linear(kernels.conv_unit(images(), conv, norm), head).shape == (4, 5)
        assert (conv.W.shape, norm.avg_var.shape) == ((8, 32, 3, 3), (8,))

    def test_no_graph_is_kept_where_nothing_needs_a_gradient(self):
        chain, head = unit(), L.Linear(32, 3)
        freeze(*chain.params(), *head.params())
        h = run(chain, images())
        pooled = kernels.max_pool(h, 2, 2)
        features = kernels.global_average_pool(pooled)
        for y in (h, pooled, features, kernels.linear(features, head)):
            assert y.creator is None
            assert not y.requires_grad

    @pytest.mark.parametrize("frozen_statistics", [False, True])
    def test_frozen_parameters_get_no_gradient(self, frozen_statistics):
        chain, x = unit(), chainer.Variable(images())
        freeze(chain.conv.W, chain.norm.gamma)
        kernels.freeze_statistics(chain.norm, frozen_statistics)
        F.sum(run(chain, x) ** 2).backward()
        assert chain.conv.W.grad is chain.norm.gamma.grad is None
        assert x.grad.any()
        assert chain.norm.beta.grad.any()

    def test_recomputing_counts_a_batch_once(self):
        plain, forgetful = unit(), unit()
        F.sum(run(plain, images()) ** 2).backward()
        F.sum(F.forget(lambda x: run(forgetful, x), chainer.Variable(images())) ** 2).backward()
        np.testing.assert_array_equal(forgetful.norm.avg_mean, plain.norm.avg_mean)
        np.testing.assert_array_equal(forgetful.conv.W.grad, plain.conv.W.grad)

    @pytest.mark.parametrize("ksize", [1, 3])
    @pytest.mark.parametrize("train", [False, True])
    @pytest.mark.parametrize("residual", [None, images()], ids=["plain", "residual"])
    def test_diverged_weights_show_in_the_output(self, ksize, train, residual):
        chain = unit(ksize)
        chain.conv.W.array[3] = np.nan
        with chainer.using_config("train", train):
            y = kernels.max_pool(run(chain, images(), residual=residual), 3, 2, 1)
        lost = np.isnan(kernels.global_average_pool(y).array)
        assert lost[:, 3].all()
        assert lost.sum() == len(lost)

    def test_wrong_shapes_get_chainers_own_errors(self):
        chain = unit()
        with pytest.raises(chainer.utils.type_check.InvalidType):
            run(chain, images()[:, :5])
        with pytest.raises(chainer.utils.type_check.InvalidType):
            run(chain, images(), residual=images()[:, :5])
        with pytest.raises(chainer.utils.type_check.InvalidType):
            kernels.conv_unit(images(), chain.conv, L.BatchNormalization(7))
        with pytest.raises(chainer.utils.type_check.InvalidType):
            kernels.linear(images(), L.Linear(3, 3))


@pytest.mark.usefixtures("cpu_backend")
class TestFastPath:
    def test_hooks_see_their_links(self):
        seen = []

        class Hook(chainer.LinkHook):
            def forward_preprocess(self, args):
                seen.append(args.link.name)

        chain = unit()
        assert is_fast(run(chain, images()))
        with Hook():
            run(chain, images())
        chain.norm.add_hook(Hook())
        run(chain, images())
        assert seen == ["conv", "norm", "norm"]

    def test_a_subclass_is_called(self):
        class Silent(L.Convolution2D):
            def forward(self, x):
                return 0 * super().forward(x)

        assert not run(unit(conv_class=Silent), images()).array.any()

    def test_uncovered_cases_go_to_the_links(self):
        with chainer.using_config("dtype", np.float64):
            assert run(unit(), images().astype(np.float64)).dtype == np.float64
        chain = unit()
        assert not is_fast(run(chain, images(), residual=images()[:1]))
        assert not is_fast(kernels.conv_unit(images(), L.Convolution2D(32, 4, 1, pad=2)))
        without_gamma = L.BatchNormalization(32, use_gamma=False)
        assert not is_fast(kernels.conv_unit(images(), chain.conv, without_gamma))

    def test_second_derivatives_are_refused_with_a_way_out(self):
        chain, x = unit(), chainer.Variable(images())
        with pytest.raises(UserError, match=r"using_backend\('chainer'\)"):
            chainer.grad([F.sum(run(chain, x))], [x], enable_double_backprop=True)
        with kernels.using_backend("chainer"):
            y = F.sum(run(chain, x))
        assert chainer.grad([y], [x], enable_double_backprop=True)[0].creator

    def test_a_graph_gives_the_same_gradient_twice(self):
        chain, x = unit(), chainer.Variable(images())
        loss = F.sum(run(chain, x, residual=x) ** 2)
        (first,) = chainer.grad([loss], [x])
        loss.backward()
        np.testing.assert_array_equal(x.grad, first.array)

    def test_no_array_that_a_caller_holds_is_reused(self):
        chain, held = unit(), []
        for seed in range(6):
            x = chainer.Variable(images(seed))
            y = run(chain, x, residual=x)
            F.sum(y**2).backward()
            views = y.array[1:, 3], x.grad.T, np.asarray(memoryview(chain.conv.W.grad))
            held += [(view, view.copy()) for view in views]
        for view, snapshot in held:
            np.testing.assert_array_equal(view, snapshot)

    def test_results_are_ordinary_arrays(self, tmp_path):
        y = infer(unit(), images())
        np.save(tmp_path / "y.npy", y)
        for twin in (np.load(tmp_path / "y.npy"), pickle.loads(pickle.dumps(y)), copy.deepcopy(y)):
            np.testing.assert_array_equal(twin, y)
        np.testing.assert_array_equal(F.reshape(y, (4, -1)).array, y.copy().reshape(4, -1))
        y += 1

    def test_python_threads_get_their_own_results(self, cpu_backend):
        chain, batches = unit(), [images(seed) for seed in range(4)] * 10

        def in_thread(x):
            with kernels.using_backend(cpu_backend):
                return infer(chain, x)

        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(in_thread, batches))
        for x, y in zip(batches, results, strict=True):
            np.testing.assert_array_equal(y, infer(chain, x))


class OldStyleNorm(L.BatchNormalization):
    def __call__(self, x):
        return 2 * L.BatchNormalization.forward(self, x)


class TestFrozenStatistics:
    @pytest.mark.parametrize("cls", [L.BatchNormalization, OldStyleNorm])
    @pytest.mark.parametrize("accelerated", [False, True])
    def test_a_direct_call_works_as_in_test_mode(self, cls, accelerated):
        norm, x = cls(32), images() + 1
        with chainer.using_config("train", False):
            expected = norm(x).array
        kernels.freeze_statistics(norm)
        if accelerated:
            kernels.accelerate(norm)
        np.testing.assert_allclose(norm(x).array, expected, rtol=1e-6)
        assert not norm.avg_mean.any()

        kernels.freeze_statistics(norm, False)
        assert not kernels.statistics_frozen(norm)
        norm(x)
        assert norm.avg_mean.all()

    @pytest.mark.parametrize(
        "duplicate",
        [chainer.Chain.copy, copy.deepcopy, lambda link: pickle.loads(pickle.dumps(link))],
    )
    def test_a_copy_starts_frozen_and_thaws_alone(self, duplicate):
        chain = unit()
        kernels.freeze_statistics(chain.norm)
        kernels.freeze_statistics(chain.norm)
        twin = duplicate(chain)
        assert kernels.statistics_frozen(twin.norm)
        assert_as_links(twin, images())
        kernels.freeze_statistics(twin.norm, False)
        assert type(twin.norm) is L.BatchNormalization
        assert kernels.statistics_frozen(chain.norm)

    def test_an_error_leaves_train_mode_on(self):
        norm = L.BatchNormalization(5)
        kernels.freeze_statistics(norm)
        with pytest.raises(chainer.utils.type_check.InvalidType):
            norm(images())
        assert chainer.config.train
