import pickle

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

import cvfinetune


def images(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def small_net():
    np.random.seed(0)
    return chainer.Sequential(
        L.Convolution2D(3, 8, 3, nobias=True),
        L.BatchNormalization(8),
        F.tanh,
        L.Convolution2D(8, 8, 3, stride=2, groups=2),
        L.Linear(6),
        L.BatchNormalization(6),
        L.Linear(3),
    )


def arrays_of(model):
    serializer = chainer.serializers.DictionarySerializer()
    serializer.save(model)
    return serializer.target


def test_training_goes_as_on_stock_links():
    x, t, trained = images(8, 3, 9, 9), np.arange(8) % 3, []
    for prepare in (cvfinetune.accelerate, lambda model: model):
        classifier = L.Classifier(prepare(small_net()))
        optimizer = chainer.optimizers.MomentumSGD(0.02).setup(classifier)
        optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.01))
        optimizer.add_hook(chainer.optimizer_hooks.GradientClipping(1))
        for _ in range(5):
            optimizer.update(classifier, x, t)
        trained.append(arrays_of(classifier))
    assert trained[0].keys() == trained[1].keys()
    for path, array in trained[0].items():
        np.testing.assert_allclose(array, trained[1][path], atol=1e-5, err_msg=path)


@pytest.mark.usefixtures("onednn")
def test_chainers_resnet_keeps_its_paths_and_results():
    np.random.seed(0)
    model, x = L.ResNet50Layers(pretrained_model=None), images(1, 3, 64, 64)

    def run():
        with chainer.using_config("train", False):
            return model(x, layers=["fc6"])["fc6"]

    paths, expected = list(arrays_of(model)), run().array
    assert cvfinetune.accelerate(model) is model
    assert list(arrays_of(model)) == paths
    with chainer.function_hooks.TimerHook() as timer:
        y = run()
    np.testing.assert_allclose(y.array, expected, atol=1e-4 * np.abs(expected).max())
    assert timer.summary()["Convolution"]["occurrence"] == 53
    assert timer.summary()["Normalization"]["occurrence"] == 53


def test_links_keep_their_keywords_and_hooks_and_can_be_pickled():
    seen = []

    class Hook(chainer.LinkHook):
        def forward_postprocess(self, args):
            seen.append(args.out.shape)

    model = pickle.loads(pickle.dumps(cvfinetune.accelerate(small_net())))
    model[0].add_hook(Hook())
    model[1](model[0](images(2, 3, 5, 5)), finetune=True)
    assert (seen, model[1].N) == ([(2, 8, 3, 3)], 1)
    assert model[-1](images(2, 4, 6), n_batch_axes=2).shape == (2, 4, 3)
