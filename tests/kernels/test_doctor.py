"""`cvfinetune doctor`, on sound kernels and on broken ones."""

import importlib.metadata
import os
import re
import sys

import pytest
import tiny

from cvfinetune.cli import main

pytestmark = pytest.mark.usefixtures("onednn")

# Python imports a sitecustomize at its start.
SABOTAGE = """
import os
from cvfinetune.kernels import onednn
sums = onednn.channel_sums
onednn.channel_sums = lambda image: 1.01 * sums(image)
onednn.max_pool = lambda *arguments: os.abort()
"""


def test_sound_kernels_pass_with_or_without_a_gpu(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    main(["doctor"])
    report = capsys.readouterr().out
    assert re.search(r"oneDNN 3.*\n +fp32\n( +\w+ +\d+ cases? agrees? to .*\n){5}", report)
    assert re.search(r"GPU 0\n  Not available. .*(cuda12|nvidia-smi)", report)
    assert report.endswith("No kernel failed.\n")


def test_a_wrong_kernel_and_a_crash_are_named(capsys, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)  # for a core dump
    with pytest.raises(SystemExit) as stop:
        main(["doctor", "-g", "-1"])
    assert stop.value.code == 1
    report = capsys.readouterr().out
    assert "WRONG: convolution with bias in fp32 is off by 1.0e-02" in report
    assert "CRASHED at max pooling in fp32 (Abort" in report


WITHOUT_GOMP = """
import ctypes
from cvfinetune.cli import main
class CDLL(ctypes.CDLL):
    def __init__(self, name, *args, **kwargs):
        if "libdnnl" in str(name):
            raise OSError("libgomp.so.1: cannot open shared object file: No such file or directory")
        super().__init__(name, *args, **kwargs)
ctypes.CDLL = CDLL
"""


def test_without_libgomp_a_command_warns_once_and_the_doctor_fails(jobs, monkeypatch):
    run = jobs.train("-e 1")
    predict = ["predict", str(run.path), str(jobs.data_yml.parent / "val")]
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(tiny.__file__), prepend=os.pathsep)
    script = f"{WITHOUT_GOMP}import tiny\nmain({predict!r})\nmain(['doctor', '-g', '-1'])"
    result = jobs.call([sys.executable, "-c", script])
    assert len(re.findall(r"warning: .*twice as long.*apt install libgomp1", result.stderr)) == 1
    assert result.returncode == 1
    assert "apt install libgomp1" in result.stdout.splitlines()[-1]


AS_ON_WINDOWS = """
import importlib.metadata as m
files = m.files
m.files = lambda name: files("absent" if name == "onednn-cpu-gomp" else name)
"""


def test_the_build_for_windows_is_used_only_after_its_check(jobs, tmp_path, monkeypatch):
    """Linux's library stands in for it, in a wheel of that name."""
    files = importlib.metadata.files("onednn-cpu-gomp")
    (info := tmp_path / "onednn_cpu_vcomp-2023.2.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: onednn-cpu-vcomp\nVersion: 2023.2.0\n")
    (info / "RECORD").write_text("dnnl.dll,,\n")
    (tmp_path / "dnnl.dll").symlink_to(next(f.locate() for f in files if f.name == "libdnnl.so.3"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    ask = "import numpy; from cvfinetune import kernels; print(kernels.describe_backend(numpy))"

    def started(cache, fault=""):
        (tmp_path / "sitecustomize.py").write_text(AS_ON_WINDOWS + fault)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        return jobs.call([sys.executable, "-B", "-c", ask])

    assert started("sound").stdout.startswith("oneDNN 3.2")
    assert len(list(tmp_path.glob("sound/cvfinetune/verdicts/*.json"))) == 3
    broken = SABOTAGE.rpartition("onednn.max_pool")[0]
    assert started("sound", broken).stdout.startswith("oneDNN 3.2")  # the verdict is kept
    refused = started("broken", broken)
    assert re.match(r"NumPy .*onednn failed its check", refused.stdout)
    assert "WRONG: convolution with bias" in refused.stderr
