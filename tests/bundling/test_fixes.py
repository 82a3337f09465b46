"""The fixes for import and for the CPU, tested on the installed Chainer."""

import re
import subprocess
import sys
import unittest
from pathlib import Path

import chainer
import chainer.functions as F
import h5py
import numpy as np
import pytest

from bundling.fixes import Edit, Fix, read_fixes

pytestmark = pytest.mark.filterwarnings("error")


def test_every_fix_has_a_test_and_a_row_in_the_manual():
    here = Path(__file__).parent
    tests = "".join(path.read_text() for path in here.glob("test_*.py"))
    manual = (here.parents[1] / "docs/install.md").read_text()
    names = {fix.name for fix in read_fixes()}
    assert names <= set(re.findall(r"^def test_(\w+)\(", tests, re.MULTILINE))
    assert names <= set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE))


@pytest.mark.parametrize("source", ["b = 1", "a = a"])
def test_a_fix_that_does_not_match_exactly_is_refused(tmp_path, source):
    (tmp_path / "x.py").write_text(source)
    with pytest.raises(ValueError, match=r"rename no longer applies: x\.py"):
        Fix("rename", "a reason", [Edit("x.py", "a", "c")]).apply(tmp_path)
    assert (tmp_path / "x.py").read_text() == source


def test_environment_check():
    code = (
        "import sys; sys.modules.update({'pkg_resources': None, 'numpy.distutils': None})\n"
        "import chainer, chainer.testing, chainermn; print(chainer.__version__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "7.8.1\n"


def test_as_strided():
    x = chainer.Variable(np.arange(3, dtype="f"))
    windows = F.as_strided(x, (2, 2), (1, 1), 0)
    F.sum(windows).backward()
    assert windows.array.tolist() == [[0, 1], [1, 2]]
    assert x.grad.tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    ("requirement", "met"), [("numpy>=2", True), ("numpy<2", False), ("no-such-package", False)]
)
def test_testing_package(requirement, met):
    from chainer import testing

    def skips(decorator):
        case = decorator(requirement)(type("Case", (unittest.TestCase,), {}))
        return getattr(case, "__unittest_skip__", False)

    assert (skips(testing.with_requires), skips(testing.without_requires)) == (not met, met)
    trainer = testing.get_trainer_with_mock_updater((3, "iteration"))
    trainer.updater.update()
    assert trainer.updater.iteration == 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_report_averages(dtype):
    value = np.array(0.9, dtype)
    summary = chainer.DictSummary()
    for _ in range(5000):
        summary.add({"plain": chainer.Variable(value), "weighted": (value, dtype(3)), "int": 2})
    expected = {"plain": float(value), "weighted": float(value), "int": 2}
    assert summary.compute_mean() == pytest.approx(expected, rel=1e-9)


def test_gradient_clipping():
    link = chainer.Link()
    with link.init_scope():
        link.w = chainer.Parameter(np.zeros(4, np.float16))
    optimizer = chainer.optimizers.SGD(lr=1).setup(link)
    optimizer.add_hook(chainer.optimizer_hooks.GradientClipping(1))
    link.w.grad = np.full(4, 200, np.float16)
    optimizer.update()
    np.testing.assert_allclose(link.w.array, -0.5, rtol=1e-3)


def test_mean_squared_error():
    x = np.full(90_000, 0.5, np.float16)
    loss = F.mean_squared_error(x, np.zeros_like(x))
    assert (loss.item(), loss.dtype) == (0.25, np.float16)


def test_hinge():
    x = chainer.Variable(np.tile(np.float16([0.75, -1]), (70_000, 1)))
    loss = F.hinge(x, np.zeros(len(x), np.int32))
    loss.backward()
    assert (loss.item(), loss.dtype) == (0.25, np.float16)
    np.testing.assert_allclose(x.grad[:, 0], -1 / len(x), rtol=1e-2)


def test_layer_normalization():
    x, gamma = np.float32([[1, 3]]), np.ones(2, "f")
    y = F.layer_normalization(x, gamma, 0 * gamma, eps=np.float64(1e-12))
    assert (y.array.tolist(), y.dtype) == ([[-1, 1]], np.float32)


@pytest.mark.parametrize(
    ("options", "row"),
    [
        ({}, [0, 2, 4, 6]),
        ({"align_corners": False}, [0, 1.5, 4.5, 6]),
        ({"mode": "nearest", "align_corners": False}, [0, 0, 6, 6]),
    ],
)
def test_resize_images(options, row):
    y = F.resize_images(np.float32([[[[0, 6]]]]), (1, 4), **options)
    np.testing.assert_allclose(y.array.ravel(), row, atol=1e-6)


def test_hdf5_strings(tmp_path):
    with h5py.File(tmp_path / "state.h5", "w") as file:
        chainer.serializers.HDF5Serializer(file)("name", "Möwe")
        assert chainer.serializers.HDF5Deserializer(file)("name", "") == "Möwe"


def test_padded_batches():
    batch = chainer.dataset.concat_examples([np.ones(1), np.ones(2)], padding=0)
    assert batch.tolist() == [[1, 0], [1, 1]]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a script needs a __main__ guard")
def test_multiprocess_iterator(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "from chainer.iterators import MultiprocessIterator\n"
        "options = dict(batch_size=2, shuffle=False, n_processes=2)\n"
        "with MultiprocessIterator(range(6), **options) as first:\n"
        "    with MultiprocessIterator(range(6), **options) as second:\n"
        "        print([next(it) for it in (first, first, second, second)])\n"
    )
    command = [sys.executable, "-W", "always::DeprecationWarning", script]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert run.stdout == "[[0, 1], [2, 3], [0, 1], [2, 3]]\n"
    assert "DeprecationWarning" not in run.stderr


@pytest.mark.parametrize("prefetched", [1, 50])
def test_iterator_exit(prefetched):
    code = (
        "from chainer.iterators import MultiprocessIterator\n"
        f"it = MultiprocessIterator(range(40), 4, n_processes=2, n_prefetch={prefetched})\n"
        "print(len([next(it) for _ in range(5)]))"
    )
    command = [sys.executable, "-c", code]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert (run.stdout, run.stderr) == ("5\n", "")
