import chainer
import numpy as np
import pytest
from PIL import Image

from cvdatasets import Dataset, FileListAnnotations
from cvdatasets.dataset import AnnotationsReadMixin, TransformMixin
from cvfinetune.data import read_annotations
from cvfinetune.errors import UserError
from cvfinetune.preprocessing import Preprocessing


@pytest.fixture
def root(tmp_path):
    (tmp_path / "images").mkdir()
    for i in range(4):
        Image.new("L", (12, 10), i).save(tmp_path / f"images/{i}.png")
    (tmp_path / "images.txt").write_text("".join(f"id{i} {i}.png\n" for i in range(4)))
    (tmp_path / "labels.txt").write_text("5000\n-1\n5000\n-1\n")
    (tmp_path / "tr_ID.txt").write_text("1\n1\n0\n2\n")
    return tmp_path


class Prepared(Dataset):
    def __init__(self, *args, prepare, **kwargs):
        super().__init__(*args, **kwargs)
        self.prepare = prepare

    def get_example(self, i):
        pixels, _, label = super().get_example(i)
        return self.prepare(pixels, size=(8, 8)), label


class Shifted(TransformMixin, AnnotationsReadMixin):
    label_shift = 1

    def transform(self, im_obj):
        return Preprocessing()(im_obj.im, self.size), im_obj.label + self.label_shift


def test_examples_are_pixels_parts_and_renumbered_labels(root):
    train, test = FileListAnnotations(root_or_infofile=root).new_train_test_datasets()
    assert (train.labels.tolist(), test.uuids.tolist()) == ([1, 0, 0], ["id2"])
    pixels, parts, label = test[0]
    np.testing.assert_array_equal(pixels, np.full((10, 12, 3), 2, np.uint8), strict=True)
    assert (parts, label) == ([], 1)


def test_a_subclass_gets_its_arguments_and_works_with_chainers_iterators(root):
    annotations = FileListAnnotations(root_or_infofile=str(root))
    train, _ = annotations.new_train_test_datasets(dataset_cls=Prepared, prepare=Preprocessing())
    batch = chainer.iterators.SerialIterator(train, 3, shuffle=False).next()
    images, labels = chainer.dataset.concat_examples(batch)
    assert (images.shape, labels.tolist()) == ((3, 3, 8, 8), [1, 0, 0])


def test_the_mixins_take_core_annotations_and_enlarge_sizes_for_training(root):
    annotations = read_annotations(root)
    dataset = Shifted(uuids=annotations.test_uuids, annotations=annotations, size=64, part_size=7)
    assert (dataset[0][0].shape, dataset[0][1]) == ((3, 73, 73), 2)
    assert tuple(dataset.part_size) == (8, 8)
    with chainer.using_config("train", False):
        assert (tuple(dataset.size), tuple(dataset.size / (2, 4))) == ((64, 64), (32, 16))


def test_a_data_yml_entry_and_another_fold(root):
    path = root / "data.yml"
    path.write_text("DATASETS: {MINE: {folder: .}}")
    annotations = FileListAnnotations(root_or_infofile=path, dataset_key="MINE", test_fold_id=2)
    assert annotations.test_uuids.tolist() == ["id3"]
    assert annotations["id3"] == (str(root / "images/3.png"), 0)
    with pytest.raises(UserError, match="dataset_key"):
        FileListAnnotations(root_or_infofile=path)
