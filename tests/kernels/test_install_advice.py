"""What -g says where CuPy is missing or broken."""

import os
import sys

import pytest


@pytest.mark.parametrize(
    ("installed", "advice"),
    [
        ("", 'Run pip install ".[cuda12]"'),
        ("cupy_cuda12x nvidia_cudnn_cu12", 'Run pip install ".[cuda12]"'),  # as on Colab
        ("nvidia_cudnn_cu13", 'Run pip install ".[cuda13]"'),  # as PyTorch leaves it
        (
            "cupy_cuda12x cupy_cuda13x",
            'pip uninstall cupy-cuda13x cupy-cuda12x, and then pip install ".[cuda12]"',
        ),
    ],
)
def test_the_advice_suits_what_is_installed(jobs, tmp_path, monkeypatch, installed, advice):
    (site := tmp_path / "site").mkdir()
    (site / "cupy.py").write_text("raise ImportError('broken')")
    for name in installed.split():
        (site / f"{name}-1.dist-info").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    if any(os.path.isdir(os.path.join(folder, "cupy")) for folder in sys.path):
        pytest.skip("a real CuPy is installed")
    result = jobs.call([sys.executable, "-m", "cvfinetune", "predict", "run", ".", "-g", "0"])
    assert result.returncode == 1
    assert advice in result.stderr
