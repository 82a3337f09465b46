import json

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

from cvfinetune.errors import UserError
from cvfinetune.inference import Predictor
from cvfinetune.models import Model, ModelFactory, Stage
from cvfinetune.models._vit import VisionTransformer
from cvfinetune.preprocessing import Preprocessing

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")


class Own(Model):
    input_sizes = (7, 7)

    def __init__(self, function):
        super().__init__()
        self.function = function
        with self.init_scope():
            self.conv = L.Convolution2D(3, 4, 1)
            self.fc = L.Linear(None, 5)

    def stages(self):
        own = Stage("own", lambda x: self.function(self.conv(x)), ("conv",))
        return [own, Stage("fc", self.fc, ("fc",))]


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


def assert_exports(model, path):
    Predictor(model).export(path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    size = model.preprocessing.size
    x = np.random.standard_normal((5, 3, size, size)).astype(np.float32)
    with chainer.using_config("train", False):
        ours = model(x).array
    assert (
        np.abs(session.run(["logits"], {"images": x})[0] - ours).max() < 1e-4 * np.abs(ours).max()
    )
    return session


def test_a_registered_model_exports_with_its_meaning(tmp_path):
    model = ModelFactory.new("tiny.Net", n_classes=3)
    model.class_names = [None, "é", "<b>"]
    model.bn1.avg_mean += 0.3
    metadata = assert_exports(model, tmp_path / "m.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["class_names"]) == model.class_names
    assert Preprocessing(**json.loads(metadata["preprocessing"])) == model.preprocessing


def test_a_resnet_exports(tmp_path):
    assert_exports(ModelFactory.new("cvmodelz.ResNet18", input_size=40), tmp_path / "m.onnx")


@pytest.mark.parametrize("dino", [False, True])
def test_a_transformer_exports(tmp_path, dino):
    switches = dict.fromkeys(["gated", "layer_scale", "pool_patches"], dino)
    model = VisionTransformer(4, width=8, depth=2, heads=2, hidden=12, patch=4, grid=3, **switches)
    model.preprocessing = Preprocessing(size=22 if dino else 12)
    for param in model.params():
        param.array += np.random.normal(0, 0.3, param.shape)
    assert_exports(model, tmp_path / "m.onnx")


VECTOR = np.array([1, 2, -1, 0.5], np.float32)
FUNCTIONS = {
    "arithmetic": lambda x: (1 - x) * x / (x * x + 2) - 3 / (abs(-x) + 1) ** 2 + F.add(x, x, x),
    "powers": lambda x: F.log(F.sqrt(F.exp(x)) + F.square(x)) + F.sigmoid(x) ** F.tanh(x),
    "waves": lambda x: F.sin(F.identity(x)) * F.cos(x) + F.cast(F.cast(x, "d"), "f"),
    "activations": lambda x: F.leaky_relu(x) + F.elu(x, 0.7) + F.relu6(9 * x) + F.softplus(x, 2),
    "limits": lambda x: F.maximum(F.clip(x, -0.2, 0.4), F.minimum(F.hard_sigmoid(x), -x)),
    "softmax": lambda x: F.softmax(x, 2) + F.log_softmax(x),
    "reductions": lambda x: F.sum(x, 1) + F.max(x, 1) + F.min(x, -3, keepdims=True)[:, 0],
    "cover_all": lambda x: F.max_pooling_2d(x, 2) + F.max_pooling_2d(x, 3, 2, 1, cover_all=False),
    "averages": lambda x: (
        F.average_pooling_2d(x, 3, 2, 1) + F.average_pooling_nd(x, (3, 3), 2, 1, pad_value=None)
    ),
    "convolution": lambda x: F.convolution_2d(
        x, np.arange(24, dtype="f").reshape(2, 2, 2, 3), None, (1, 2), (2, 1), dilate=2, groups=2
    ),
    "norms": lambda x: F.normalize(F.group_normalization(x, 2, VECTOR, VECTOR)),
    "response": lambda x: F.local_response_normalization(x, 3, 2, 0.5),
    "axes": lambda x: F.moveaxis(F.rollaxis(F.swapaxes(x, 1, 3), 2, 1), 1, -1),
    "shapes": lambda x: F.transpose(F.transpose(F.squeeze(F.expand_dims(x, 2), 2)))[..., None],
    "slices": lambda x: x[:, -1, ::-2, 1:-2] + x[..., 0, :4],
    "pieces": lambda x: F.stack([F.split_axis(x, [1, 3], 1)[1], F.split_axis(x, 2, 1)[0]], 2),
    "pad": lambda x: F.pad(x, [(0, 0), (0, 1), (2, 0), (1, 1)], "constant", constant_values=2),
    "batch twice": lambda x: F.concat(F.split_axis(F.matmul(x, x, transa=True), 2, 1), 3),
    "broadcast": lambda x: F.concat([x, F.broadcast_to(VECTOR[:, None, None], x.shape)]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_chainers_functions_export(tmp_path, name):
    assert_exports(Own(FUNCTIONS[name]), tmp_path / "m.onnx")


class ReLU(chainer.FunctionNode):
    """Not Chainer's, though it has that name."""

    def forward(self, inputs):
        return (inputs[0] * 2,)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.arctan(F.cumsum(x, 1)), "cannot be exported: Cumsum, Arctan"),
        (lambda x: x[:, [0, 2]], "GetItem with an array"),
        (lambda x: ReLU().apply([x])[0], "cannot be exported: ReLU"),
        (lambda x: x * float(x.array.std()), "is off in onnxruntime"),
        (lambda x: x + np.tanh(x.array), "fails in onnxruntime"),
        (lambda x: F.relu(x) if len(x) % 2 else x, "other functions for another batch size"),
    ],
)
def test_what_cannot_be_exported_is_named_and_not_written(tmp_path, function, message):
    with pytest.raises(UserError, match=message):
        Predictor(Own(function)).export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
