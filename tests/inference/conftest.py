import shutil

import numpy as np
import plots
import pytest
from album import Album

from cvfinetune.models import Classifier, ModelFactory


@pytest.fixture
def blank_plots():
    with plots.blank_plots():
        yield


@pytest.fixture(scope="session")
def _fitted(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, plots.blank_plots():
        patch.setenv("CVFINETUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.chdir(root := tmp_path_factory.mktemp("fitted"))
        np.random.seed(0)
        Classifier(ModelFactory.new("tiny.Net")).save("backbone.npz")
        album = Album("backbone.npz")
        album.fit(album.colours(red=30, green=30, blue=30), only_head=True, input_size=32)
        album.colours("card", red=3, green=3, blue=3)
    return root


@pytest.fixture
def fitted(_fitted, tmp_path, monkeypatch, blank_plots):
    """In a folder with photos/, their run/, and a card/ of nine more. Returns an `Album`."""
    monkeypatch.chdir(shutil.copytree(_fitted, tmp_path / "desk"))
    album = Album("backbone.npz")
    album.rng = np.random.default_rng(1)
    return album
