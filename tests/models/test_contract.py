"""What holds for every registered model."""

import chainer
import numpy as np
import pytest

from cvfinetune.models import Classifier, ModelFactory
from cvfinetune.models._keywords import select
from cvfinetune.models._weights import Weights

pytestmark = pytest.mark.usefixtures("quick_draws")
# They repeat the layers of VGG16 and ResNet50 more often, and take seconds to train and save.
ONLY_DEEPER = ("cvmodelz.VGG19", "cvmodelz.ResNet101", "cvmodelz.ResNet152")


def predict(model, images):
    with chainer.using_config("train", False), chainer.no_backprop_mode():
        return model(images).array


@pytest.mark.parametrize("name", ModelFactory.get_models())
def test_a_model_trains_saves_loads_and_predicts_the_same(name, tmp_path):
    model = ModelFactory.new(name, n_classes=3)
    clf, size = Classifier(model), max(model.min_size, 32)
    images = np.random.default_rng(0).standard_normal((3, 3, size, size), np.float32)

    params = dict(clf.namedparams())
    roots = [f"/model/{link}/" for stage in model.stages() for link in stage.links]
    assert all(sum(f"{path}/".startswith(root) for root in roots) == 1 for path in params)
    head = {path for path, p in params.items() if any(p is q for q in model.clf_layer.params())}
    assert select(clf, "head") == head
    assert select(clf, "backbone") & params.keys() == params.keys() - head
    if name in ONLY_DEEPER:
        assert predict(model, images[:1]).shape == (1, 3)
        return

    first = next(p for path, p in params.items() if f"{path}/".startswith(roots[0]))
    # Statistics over so few pixels make huge gradients.
    chainer.optimizers.SGD(1e-15).setup(clf).update(clf, images, np.array([0, 2, 2], np.int32))
    assert first.grad.any()
    assert model.clf_layer.b.array.all()
    clf.cleargrads()

    expected = predict(model, images[:1])
    clf.save(tmp_path / "clf.npz")
    weights = Weights.read(tmp_path / "clf.npz")
    (tmp_path / "clf.npz").unlink()  # up to half a gigabyte
    loaded = ModelFactory.new(weights.description["model_type"])
    weights.load_into(loaded, keep_head=True)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(predict(loaded, images[:1]), expected, strict=True)


def test_top5_breaks_ties_by_row_and_counts_nan_as_a_miss():
    classifier = Classifier(ModelFactory.new("tiny.Plain", n_classes=8))
    scores = np.random.default_rng(0).integers(3, size=(200, 8)).astype("f")
    labels = np.arange(200) % 8
    best = np.argsort(-scores, axis=1, kind="stable")[:, :5]
    for values, expected in (
        (scores, (best == labels[:, None]).any(1).mean()),
        (scores * np.nan, 0),
    ):
        found = classifier.evaluations(chainer.Variable(values), labels)
        assert found["top5_accuracy"] == expected
