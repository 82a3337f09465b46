"""Choosing back end and threads, and what holds for a whole process."""

import os
import re
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest

from cvfinetune import kernels
from cvfinetune.errors import UserError
from cvfinetune.kernels import _threads

PROGRAM = """
import hashlib, os, sys
import chainer, chainer.functions as F, chainer.links as L, numpy as np
from cvfinetune import kernels

np.random.seed(0)
net = chainer.ChainList(
    L.Convolution2D(3, 32, 5, 2, 2), L.BatchNormalization(32),
    L.Convolution2D(32, 32, 3, 1, 1), L.BatchNormalization(32),
    L.Convolution2D(32, 64, 3, 2, 1), L.Convolution2D(64, 64, 1), L.Linear(64, 4),
)
optimizer = chainer.optimizers.MomentumSGD().setup(net)

def loss(x):
    h = kernels.max_pool(kernels.conv_unit(x, net[0], net[1]), 3, 2, 1)
    h = kernels.conv_unit(h, net[2], net[3], residual=h)
    h = kernels.conv_unit(kernels.conv_unit(h, net[4]), net[5])
    y = kernels.linear(kernels.global_average_pool(h), net[6])
    return F.softmax_cross_entropy(y, np.arange(len(x)) % 4)

def step(n=4, height=64, width=64):
    optimizer.update(loss, np.random.rand(n, 3, height, width).astype(np.float32))

def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
"""


def output_of(code, before=""):
    program = before + PROGRAM + textwrap.dedent(code)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
    result = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        timeout=300,
        env=environment,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.usefixtures("onednn")
def test_the_description_follows_the_selection():
    automatic = kernels.describe_backend(np)
    assert re.fullmatch(r"oneDNN 3\.2 \([-\w.]+\), \d+ threads?", automatic)
    with kernels.using_backend("chainer"):
        assert kernels.describe_backend(np) == "Chainer (as asked)"
        with kernels.using_backend("onednn"):
            assert kernels.describe_backend(np) == automatic
            assert kernels.describe_backend(types.ModuleType("cupy")).startswith("Chainer (")
    assert kernels.describe_backend(np) == automatic


def test_bad_choices_are_named():
    with pytest.raises(UserError, match="Did you mean 'onednn'"), kernels.using_backend("oneDNN"):
        pass
    with pytest.raises(UserError, match="at least 1"):
        kernels.set_threads(0)


def test_without_the_library_numpy_trains_and_asking_for_it_is_an_error():
    hide = "import importlib.metadata as m; files = m.files; m.files = lambda name: files('absent')"
    code = """
        step()
        print(kernels.describe_backend(np))
        try:
            kernels.using_backend("onednn").__enter__()
        except ValueError as error:
            print(type(error).__name__, error)
    """
    description, error = output_of(code, before=hide)
    assert re.match(r"NumPy 2.*, 1 thread \(onednn cannot be loaded: ", description)
    assert re.fullmatch("UserError .*cannot be loaded.*--backend auto.", error)


@pytest.mark.usefixtures("onednn")
def test_processes_agree_to_the_bit_and_forked_children_finish():
    code = """
        kernels.set_threads(3)
        for _ in range(2):
            step(5, 240, 240)
        print(hashlib.sha256(b"".join(p.array.tobytes() for p in net.params())).hexdigest())
        print(kernels.describe_backend(np), flush=True)
        if os.fork() == 0:
            import signal
            signal.alarm(120)
            step()
            print(kernels.describe_backend(np))
        else:
            sys.exit(os.wait()[1] != 0)
    """
    first = output_of(code)
    assert [line.split(", ")[1] for line in first[1:]] == ["3 threads", "1 thread"]
    dirty = "import numpy; litter = [numpy.full(n, numpy.nan) for n in range(1, 3000, 7)][::2]"
    assert output_of(code, before=dirty) == first


@pytest.mark.usefixtures("onednn")
def test_memory_is_flat_over_steps_and_bounded_over_shapes():
    code = """
        import gc
        gc.disable()  # arrays must not wait for the cycle collector
        for steps in (10, 200):
            for _ in range(steps):
                step()
            print(megabytes())
        gc.enable()
        sides = range(40, 100, 4)
        sizes = np.random.permutation([(h, w) for h in sides for w in sides])
        for half in np.array_split(sizes, 2):
            for height, width in half:
                step(2, height, width)
            print(megabytes())
    """
    warm, after_steps, full, after_shapes = map(float, output_of(code))
    assert after_steps - warm < 2
    # The first half fills the cache of primitives. Kept forever, the second would take as much.
    assert after_shapes - full < 0.2 * (full - after_steps)


@pytest.mark.parametrize(
    ("membership", "files", "variable", "expected"),
    [
        ("", {}, "", 8),
        ("", {}, "3,2", 3),
        ("", {}, "64", 8),
        ("", {}, "many", 8),
        ("0::/", {"cpu.max": "max 100000"}, "", 8),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, "", 2),
        ("2:cpu:/job", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, "", 8),
        ("2:cpu:/job", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, "6", 4),
    ],
)
def test_available_threads(membership, files, variable, expected, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(_threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_threads, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert kernels.available_threads() == expected
