"""Weight files of cvfinetune 0.12, against what it computed from them."""

import functools
import hashlib
import http.server
import threading
import zipfile

import chainer
import numpy as np
import old_weights
import pytest

from cvfinetune import kernels
from cvfinetune._storage import state_of
from cvfinetune.errors import UserError
from cvfinetune.models._weights import Weights
from cvmodelz.classifiers import Classifier
from cvmodelz.models import ModelFactory

pytestmark = pytest.mark.usefixtures("quick_draws")
OLD = old_weights.outputs()


@pytest.fixture(scope="module")
def tensor():
    """Models share many keys, and the two VGGs 100 million weights."""
    return functools.cache(old_weights.tensor)


def old_shapes(model):
    shapes = {path[1:]: param.shape for path, param in model.namedparams()}
    for path, link in model.namedlinks():
        shapes |= {f"{path[1:]}/{n}": np.shape(getattr(link, n)) for n in link._persistent}
    if model.variant == "torch":
        shapes["conv1/b"] = (64,)
    head = model.clf_layer_name
    return shapes | {f"{head}/W": (7, model.clf_layer.in_size), f"{head}/b": (7,)}


def logits(clf, size):
    with chainer.using_config("train", False), chainer.no_backprop_mode():
        return clf.model(old_weights.probe(size), layer_name=clf.layer_name).array[0]


def assert_old_logits(clf, name):
    for size, expected in OLD["logits"][name].items():
        tolerance = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(logits(clf, int(size)), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", OLD["logits"])
def test_an_old_file_gives_the_old_logits(name, tensor, tmp_path, caplog):
    clf = Classifier(ModelFactory.new(name))
    shapes = old_shapes(clf.model)
    assert old_weights.digest(shapes) == OLD["keys"][name]
    path = tmp_path / "clf_final.npz"
    np.savez(path, **{f"model/{k}": tensor(f"model/{k}", shape) for k, shape in shapes.items()})
    clf.load(path, n_classes=7, strict=True)
    path.unlink()
    assert_old_logits(clf, name)
    assert ("--legacy_mirror" in caplog.text) == name.startswith(("cvmodelz.Res", "cvmodelz.VGG"))


def test_a_slim_checkpoint_gives_the_old_logits(tensor, tmp_path, jobs):
    clf = Classifier(ModelFactory.new("cvmodelz.InceptionV3"))
    ours = {k: tensor(f"model/{k}", shape) for k, shape in old_shapes(clf.model).items()}
    slim = {
        "Logits/Conv2d_1c_1x1/weights": ours["fc/W"].T[None, None],
        "Logits/Conv2d_1c_1x1/biases": ours["fc/b"],
        "AuxLogits/Conv2d_1b_1x1/weights": np.zeros((1, 1, 768, 128), "f"),
    }
    for unit, scope in OLD["slim"].items():
        slim[f"{scope}/weights"] = ours[f"{unit}/conv/W"].transpose(2, 3, 1, 0)
        for a, b in [("beta",) * 2, ("moving_mean", "avg_mean"), ("moving_variance", "avg_var")]:
            slim[f"{scope}/BatchNorm/{a}"] = ours[f"{unit}/bn/{b}"]
    np.savez(tmp_path / "model.inat.ckpt.npz", **slim)
    clf.load(tmp_path / "model.inat.ckpt.npz", strict=True)
    np.testing.assert_allclose(
        logits(clf, 107), OLD["logits"]["cvmodelz.InceptionV3"]["107"], atol=1e-5
    )

    tuner = jobs.build("-mt cvmodelz.InceptionV3 --weights model.inat.ckpt.npz --input_size 80")
    white = tuner.model.prepare(np.full((9, 9, 3), 255, np.uint8))
    assert (white.min(), tuner.model.prepare(np.zeros((9, 9))).max()) == (1, -1)
    assert logits(tuner.clf, 80).shape == (3,)  # a size at which 0.12 crashed
    with pytest.raises(UserError, match=r"at least 69 px.*--input_size"):
        logits(tuner.clf, 68)


def test_inceptions_pooling_branch_agrees_with_chainer():
    conv = chainer.links.Convolution2D(8, 4, 1, nobias=True)
    results = []
    for backend in ("auto", "chainer"):
        norm = chainer.links.BatchNormalization(4)
        x = chainer.Variable(np.random.default_rng(0).standard_normal((2, 8, 5, 6), "f"))
        conv.cleargrads()
        with kernels.using_backend(backend):
            y = kernels.pooled_conv_unit(x, conv, norm)
            chainer.functions.sum(y * x.array[:, :4]).backward()
        results.append([y.array, x.grad, conv.W.grad, norm.avg_var])
    for fast, stock in zip(*results, strict=True):
        np.testing.assert_allclose(fast, stock, rtol=1e-3, atol=1e-4)


def test_keras_files_are_refused_by_name(tmp_path):
    with pytest.raises(UserError, match=r"Keras \.h5"):
        ModelFactory.new("tiny.Net", pretrained_model=tmp_path / "inception.h5")


def test_another_depth_is_refused_also_when_loading_is_lenient():
    arrays = {f"model/{k}": v for k, v in state_of(ModelFactory.new("cvmodelz.ResNet18")).items()}
    deeper = ModelFactory.new("cvmodelz.ResNet34")
    with pytest.raises(UserError, match="holds weights of ResNet-18"):
        Weights("w.npz", arrays, {}).load_into(deeper, keep_head=False, strict=False)


@pytest.fixture
def releases(tmp_path, monkeypatch):
    """A folder that is served in place of chainercv2's releases."""
    from chainercv2.models import model_store

    folder = tmp_path / "site/releases/download/v1"
    folder.mkdir(parents=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(model_store, "imgclsmob_repo_url", url)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_chainercv2s_weights_are_downloaded_checked_and_kept(releases, jobs, monkeypatch):
    from chainercv2.models import model_store

    network = ModelFactory.new("chainercv2.resnet18").wrapped
    chainer.serializers.save_npz("bare.npz", network, compression=False)
    content = (jobs.folder / "bare.npz").read_bytes()
    sha1 = hashlib.sha1(content).hexdigest()
    monkeypatch.setitem(model_store._model_sha1, "resnet18", ("0900", sha1, "v1"))
    name, flags = f"resnet18-0900-{sha1[:8]}.npz", "-mt chainercv2.resnet18 --pretrained"

    def publish(data):
        with zipfile.ZipFile(releases / f"{name}.zip", "w") as archive:
            archive.writestr(name, data)

    with pytest.raises(UserError, match=r"chainercv2\.resnet18 from http.*404.*--weights"):
        jobs.build(flags)
    publish(b"other")
    with pytest.raises(UserError, match="checksum"):
        jobs.build(flags)
    publish(content)
    stem = jobs.build(flags).model.wrapped.features.init_block.conv.conv
    np.testing.assert_array_equal(stem.W.array, network.features.init_block.conv.conv.W.array)
    (releases / f"{name}.zip").unlink()
    assert ModelFactory.new("chainercv2.resnet18", pretrained_model="auto").n_classes == 1000
