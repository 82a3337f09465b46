import re
from importlib import metadata
from pathlib import Path

import chainer
import pytest

from cvfinetune import kernels


@pytest.fixture
def gpu():
    cupy = pytest.importorskip("cupy", reason="needs CuPy and a GPU")
    if not cupy.is_available():
        pytest.skip("needs a GPU")
    device = chainer.get_device(0)
    with chainer.using_device(device):
        yield device


@pytest.fixture(params=["chainer", "cudnn"])
def backend(request, gpu):
    """Each back end, selected. Beside a GPU, one that cannot be had is a failure."""
    with kernels.using_backend(request.param):
        yield request.param


@pytest.fixture(scope="session")
def header():
    """The declarations of the installed cuDNN, on one line."""
    import cupy

    from cvfinetune.kernels.cudnn._library import wheel_files

    try:
        files = wheel_files(cupy.cuda.driver.get_build_version() // 1000)
    except metadata.PackageNotFoundError:
        pytest.skip("needs cuDNN's wheel, but no GPU")
    text = "".join(Path(files[f"cudnn_{part}.h"]).read_text() for part in ("graph", "ops", "cnn"))
    text = re.sub(r"/\*.*?\*/|CUDNNWINAPI|CUDNN_DEPRECATED\w*", "", text, flags=re.S)
    return " ".join(text.split())
