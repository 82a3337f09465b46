import numpy as np
import pytest

from cvfinetune import kernels


@pytest.fixture(scope="session")
def onednn():
    """Skips the test on platforms for which oneDNN has no wheel."""
    if not (description := kernels.describe_backend(np)).startswith("oneDNN"):
        pytest.skip(description)
