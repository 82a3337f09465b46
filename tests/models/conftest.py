import chainer
import numpy as np
import pytest


@pytest.fixture
def quick_draws(monkeypatch):
    """Chainer needs a second for a large model's normal draws. These come from a short series."""
    series = np.random.default_rng(0).standard_normal(100_000, np.float32)

    def fill(self, array):
        values = array.reshape(-1)
        for start in range(0, len(values), 50_000):
            part, offset = values[start : start + 50_000], np.random.randint(50_000)
            np.multiply(series[offset : offset + len(part)], np.float32(self.scale), out=part)

    monkeypatch.setattr(chainer.initializers.Normal, "__call__", fill)
