import platform

import numpy as np
import pytest

from cvfinetune import kernels


@pytest.fixture(scope="session")
def onednn():
    """Skips the test on platforms for which oneDNN has no wheel. On others it has to load."""
    if not (description := kernels.describe_backend(np)).startswith("oneDNN"):
        has_wheel = (platform.system(), platform.machine()) == ("Linux", "x86_64")
        (pytest.fail if has_wheel else pytest.skip)(description)


@pytest.fixture(scope="module", params=["onednn", "numpy"])
def cpu_backend(request):
    if request.param == "onednn":
        request.getfixturevalue("onednn")
    with kernels.using_backend(request.param):
        yield request.param
