"""Wrong labels, unknown photos, new classes and heatmaps with -g 0."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import cvfinetune
from cvfinetune.cli import main
from cvfinetune.inference import Predictor
from tests.models.test_libraries import load, write

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_the_loop_gives_what_it_does_on_the_cpu(album, gpu):
    album.colours(red=12, green=12, blue=8)
    Path("photos/red/0.png").rename("photos/green/wrong.png")
    flags = "--labels -mt tiny.Net --weights backbone.npz --precision fp32 --csv"
    for n in (0, -1):
        main(f"check photos {flags} {n + 1}.csv -g {n}".split())
    here, there = ({r["path"]: float(r["score"]) for r in album.rows(f"{n}.csv")} for n in (1, 0))
    assert here == pytest.approx(there, abs=1e-2)

    shutil.move("photos/blue", "new/blue")
    album.fit(only_head=True, gpu=0)
    main(["fit", "new", "--from", "run", "-o", "more", "-g", "0"])
    models, photo = [cvfinetune.load("more", gpu=n) for n in (0, -1)], album.blotches(2)
    here, there = (model.predict(photo, reject_unknown=True)[0] for model in models)
    assert (here.label, here.status) == ("blue", there.status)
    assert here.likeness == pytest.approx(there.likeness, abs=1e-3)
    np.testing.assert_allclose(*(model.explain(photo).grid for model in models), atol=1e-2)


def test_a_transformers_heatmap(album, gpu):
    model = load(write("m", "Dinov2WithRegistersForImageClassification"))
    photo = album.blotches().resize((48, 32))
    expected = Predictor(model).explain(photo).grid
    assert expected.max() == 1
    found = Predictor(model.to_device(gpu)).explain(photo).grid
    np.testing.assert_allclose(found, expected, atol=1e-2)
