"""The augmentations that are torchvision's."""

from dataclasses import replace

import chainer
import numpy as np
import pytest
from PIL import Image

from cvfinetune.data import Augmentation
from cvfinetune.errors import UserError
from cvfinetune.options import FLAGS
from cvfinetune.preprocessing import Preprocessing
from tests.data.record_torchvision import SIDE, checksum, drawn

# From record_torchvision.py, with torchvision 0.29.1.
TORCHVISION = {
    "random_resized_crop": 3928948116,
    "vertical_flip": 602723317,
    "trivial_augment": 1062141624,
    "rand_augment": 4224914554,
    "random_erasing": 2563748763,
}
ALL = "--augmentations " + " ".join(TORCHVISION)


@pytest.mark.parametrize("name", TORCHVISION)
def test_the_same_random_numbers_give_torchvisions_pixels(name):
    augment = Augmentation([name])
    prepare = Preprocessing(SIDE, "squash", interpolation="bilinear", mean=(0, 0, 0))
    assert checksum(drawn(name, lambda image: augment(image, prepare))) == TORCHVISION[name]


def test_the_released_ones_draw_what_they_drew():
    augment = Augmentation(["random_crop", "random_flip", "random_rotation", "color_jitter"])
    assert checksum(drawn("", lambda image: augment(image, Preprocessing(32)))) == 2014716881


def test_the_flag_and_the_class_know_the_same_names():
    assert set(FLAGS["augmentations"].read.choices) == set(Augmentation.NAMES)
    with pytest.raises(UserError, match="random_crop or random_resized_crop, not both"):
        Augmentation(["random_resized_crop", "random_crop"])


@pytest.mark.parametrize("prepare", [Preprocessing(16), Preprocessing(16, "squash").as_bgr()])
def test_an_erased_pixel_normalises_to_zero_and_the_photo_stays(prepare):
    photo, augment = Image.new("RGB", (16, 16), "white"), Augmentation(["random_erasing"])
    np.random.seed(0)
    inputs = np.stack([prepare.normalize(augment(photo, prepare)) for _ in range(20)])
    erased = inputs[inputs < 2]
    assert erased.size
    assert abs(erased).max() < 0.5 / 255 / min(prepare.std)
    assert np.asarray(photo).min() == 255


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (300, 2)])
def test_any_photo_becomes_the_square(size):
    augment, photo = Augmentation(TORCHVISION), Image.new("RGB", size, "red")
    np.random.seed(0)
    assert {augment(photo, Preprocessing(8)).size for _ in range(30)} == {(8, 8)}


def test_reduced_decoding_leaves_enough_pixels_for_the_smallest_crop():
    prepare = replace(Preprocessing(100), reduced_decode=True)
    side = Augmentation(["random_resized_crop"]).min_side(prepare)
    assert (side**2 * 0.08 * 3 / 4) ** 0.5 == pytest.approx(100.5, abs=0.5)


def test_the_seed_decides_whatever_the_workers(jobs):
    inline, in_workers = jobs.train(ALL, "-e 1"), jobs.train(ALL, "-e 1 -j 2")
    assert inline.same_weights(in_workers)
    assert not inline.same_weights(jobs.train("-e 1 --augmentations"))


@pytest.mark.gpu
@pytest.mark.slow
def test_they_reach_the_gpu_as_bytes(jobs):
    pytest.importorskip("cupy", reason="needs CuPy and a GPU, or make test-emulated")
    tuner = jobs.build(ALL, "-g 0 -j 0")
    batch = next(tuner.train_iter)
    assert batch.examples[0][0].dtype == np.uint8
    expected, _ = chainer.dataset.concat_examples(next(jobs.build(ALL).train_iter))
    np.testing.assert_array_equal(tuner.updater.converter(batch, tuner.device)[0].get(), expected)
