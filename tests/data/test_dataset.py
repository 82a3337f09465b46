from dataclasses import replace

import numpy as np
import pytest
from chainer.dataset import concat_examples
from PIL import Image

from cvfinetune.data import Augmentation, ImageDataset, Loader, read_annotations
from cvfinetune.errors import UserError
from cvfinetune.preprocessing import Preprocessing

RAW = Preprocessing(28, white=255, mean=(0, 0, 0), std=(1, 1, 1))
# Red counts the columns and green the rows, so a result shows where it was cut from.
RULER = Image.fromarray(
    np.dstack([*np.indices((128, 256))[::-1], np.zeros((128, 256))]).astype("B")
)


def draws(augment, image=RULER, n=60):
    np.random.seed(0)
    return np.stack([np.asarray(augment(image, RAW)) for _ in range(n)]).astype(int)


@pytest.fixture
def annotations(tmp_path):
    sizes = {"train/a/1": (300, 200), "train/a/2": (5, 90), "train/b/1": (1, 1), "val/b/1": (9, 9)}
    for name, size in sizes.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        RULER.resize(size).save(tmp_path / f"{name}.jpg")
    return read_annotations(tmp_path)


def test_without_a_crop_the_preprocessing_frames():
    assert (draws(Augmentation([]), n=2) == np.asarray(RAW.frame(RULER))).all()


def test_random_crops_keep_their_scale_and_reach_every_edge():
    crops = draws(Augmentation(["random_crop"]))
    first, last = crops[:, 0, 0, :2], crops[:, -1, -1, :2]
    np.testing.assert_allclose(last - first, 128 * 0.875 * 27 / 28, atol=1)
    assert (first.min(axis=0) < 8).all()
    assert (last.max(axis=0) > (247, 119)).all()


def test_the_centre_crop():
    crops = draws(Augmentation(["center_crop"]), n=3)
    np.testing.assert_allclose(crops[:, 0, 0, :2], [[73.5, 9.5]] * 3, atol=0.5)


def test_flips_are_left_to_right_and_rotations_quarter_turns():
    def distinct(images):
        return {image.astype("B").tobytes() for image in images}

    plain = np.asarray(RAW.frame(RULER))
    assert distinct(draws(Augmentation(["random_flip"]))) == distinct([plain, plain[:, ::-1]])
    turned = [np.rot90(plain, k) for k in range(4)]
    assert distinct(draws(Augmentation(["random_rotation"]))) == distinct(turned)


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_each_jitter_scales_the_distance_from_its_own_grey(name):
    pixels = np.full((28, 28, 3), (140, 80, 60), np.uint8)
    pixels[14:] = (70, 150, 160)
    image = Image.fromarray(pixels)
    plain = np.asarray(RAW.frame(image)).astype(float)
    grey = (plain @ (0.299, 0.587, 0.114))[..., None]
    centre = {"brightness": 0, "contrast": grey.mean(), "saturation": grey}[name]
    strengths = {"brightness": 0, "contrast": 0, "saturation": 0, name: 0.2}
    results = draws(Augmentation(["color_jitter"], **strengths), image)
    before, after = plain - centre, results - centre
    factors = (after * before).sum(axis=(1, 2, 3)) / (before**2).sum()
    np.testing.assert_allclose(after, factors[:, None, None, None] * before, atol=1)
    np.testing.assert_allclose([factors.min(), factors.max()], [0.8, 1.2], atol=0.03)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["random_crop", "center_crop"], {}, "not both"),
        (["random_flop"], {}, "Did you mean 'random_flip'"),
        (["color_jitter"], {"contrast": -1}, "--contrast_jitter"),
    ],
)
def test_bad_augmentations(names, options, message):
    with pytest.raises(UserError, match=message):
        Augmentation(names, **options)


@pytest.mark.parametrize("augment", [None, Augmentation(["random_crop", "color_jitter"])])
def test_mixed_sizes_form_a_batch(annotations, augment):
    dataset = ImageDataset(annotations, annotations.train_uuids, RAW, augment, rows=[7, 4])
    images, labels = concat_examples(next(Loader(dataset, 8, seed=0, shuffle=False)))
    assert (images.shape, images.dtype) == ((3, 3, 28, 28), np.float32)
    assert (labels.tolist(), labels.dtype) == ([7, 7, 4], np.int32)


def test_reduced_decoding_is_opt_in_and_leaves_enough_pixels(annotations):
    def decoded_size(prepare, augment=None):
        return ImageDataset(annotations, [], prepare, augment).read("train/a/1.jpg").size

    full, crop = replace(RAW, size=46), Augmentation(["random_crop"])
    reduced = replace(full, reduced_decode=True)
    assert decoded_size(full) == decoded_size(full, crop) == (300, 200)
    assert decoded_size(reduced) == (75, 50)
    assert decoded_size(reduced, crop) == (150, 100)


def test_a_file_damaged_during_training_is_named_from_a_worker(annotations):
    annotations.image_path("train/b/1.jpg").write_text("no image")
    dataset = ImageDataset(annotations, annotations.train_uuids, RAW)
    with pytest.raises(UserError) as caught:
        next(Loader(dataset, 3, seed=0, n_jobs=1))
    assert str(caught.value).startswith(f"Cannot read the image {annotations.image_folder}/train/b")
