"""Parts, boxes, hierarchies and sampling."""

import zlib

import networkx
import numpy as np
import old_weights
import pytest

from cvdatasets import AnnotationArgs, AnnotationFiles, FileListAnnotations, Hierarchy
from cvdatasets.dataset import (
    AnnotationsReadMixin,
    ImageWrapperDataset,
    SamplingMixin,
    SamplingType,
)
from cvdatasets.utils import color_jitter, read_image
from cvfinetune.errors import UserError

OLD = old_weights.outputs()


def annotations(birds, parts="GT"):
    return FileListAnnotations.new(AnnotationArgs(birds, "BIRDS", parts, None))


def first(annot, **kwargs):
    return annot.new_dataset("test", ImageWrapperDataset, **kwargs)[0]


@pytest.mark.parametrize(
    ("case", "ratio", "kwargs"),
    [
        ("points", 0.31, {}),
        ("rescaled points", 0.5, {"part_rescale_size": 40}),
        ("rescaled boxes", -1, {"part_rescale_size": 100}),
        ("grid", 0.33, {"uniform_parts": True}),
        ("points in a box", 0.31, {"crop_to_bb": True}),
    ],
)
def test_crops_are_the_old_ones(birds, case, ratio, kwargs):
    annot = annotations(birds)
    if "boxes" in case:
        annot.set_parts("0", np.array([[0, 10, 20, 50, 40], [1, 60, 70, 40, 30]]))
    crops = first(annot, ratio=ratio, **kwargs).visible_crops(ratio)
    assert [[*crop.shape, zlib.crc32(crop.tobytes())] for crop in crops] == OLD["crops"][case]


def test_a_grid_covers_the_image_also_with_more_rows_than_columns(birds):
    image = first(annotations(birds, "UNI2x2"))
    assert [tuple(part.xy) for part in image.parts] == [(0, 0), (15, 0), (0, 10), (15, 10)]
    cells = image.crop(0, 0, 30, 3).uniform_parts(0.5).visible_crops(None)
    rows = [np.hstack(cells[i : i + 2]) for i in (0, 2, 4)]
    np.testing.assert_array_equal(np.vstack(rows), image.im_array[:3])


def test_parts_outside_the_box_can_be_hidden(birds):
    (birds.parent / "bounding_boxes.txt").write_text("".join(f"{i} 9 9 20 11\n" for i in range(10)))
    ids, places = first(annotations(birds), parts_in_bb=True, crop_to_bb=True).visible_part_locs()
    assert (ids.tolist(), places.tolist()) == ([3], [[19], [10]])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("parts/part_locs.txt", "id part x y visible\n", r"part_locs\.txt, line 1"),
        ("parts/part_locs.txt", "0 1 2 3 1\n\n1 1 2 3 4 5\n", "line 3"),
        ("bounding_boxes.txt", "0 1 2 3 4\n", "for the ids '1', '2'"),
        ("hierarchy.txt", "5 7\n7 5\n", "cycle"),
    ],
)
def test_bad_files_are_named(birds, name, text, message):
    (birds.parent / name).write_text(text)
    with pytest.raises(UserError, match=message):
        first(annotations(birds), crop_to_bb=True)


def test_a_dataset_that_cannot_take_parts_says_so(birds):
    with pytest.raises(UserError, match="UniformPartMixin"):
        annotations(birds).new_dataset("test", AnnotationsReadMixin)


def test_real_parts_lie_in_their_boxes(shared):
    annot = FileListAnnotations(root_or_infofile=shared / "data/cub50")
    _, x, y, visible = annot.part_locs.T
    box = annot.bounding_boxes
    inside = (abs(x - box["x"] - box["w"] / 2) <= box["w"] / 2 + 1) & (y >= box["y"] - 1)
    assert annot.part_locs.shape == (2889, 15, 4)
    assert inside[visible == 1].mean() > 0.98


def test_further_files(birds):
    files = AnnotationFiles("zoom.txt", root=birds.parent, absent=("absent.txt", False))
    assert (files.zoom[:2], files.absent) == (["0", "1"], None)
    with pytest.raises(UserError, match=r"absent\.txt"):
        AnnotationFiles("absent.txt", root=birds.parent, load_strict=True)
    assert read_image(birds.parent / "images/0.png", n_retries=2).size == (30, 21)


def test_the_hierarchy_is_the_old_one():
    pairs = [(5, 20), (9, 21), (7, 21), (21, 30), (20, 30), (7, 20), (3, 31), (4, 9)]
    hierarchy, old = Hierarchy(pairs, [5, 7, 9, 3].__getitem__), OLD["hierarchy"]
    assert list(hierarchy.orig_lab_to_dimension) == old["concepts"]
    assert list(networkx.topological_sort(hierarchy.graph)) == old["concepts"]
    assert hierarchy.embed_labels(np.arange(4)).tolist() == old["embedded"]
    assert hierarchy.loss_mask(np.arange(4)).tolist() == old["mask"]
    (found,) = hierarchy.deembed_dist(np.linspace(0.9, 0.2, hierarchy.n_concepts)[None])
    np.testing.assert_allclose(found, old["deembedded"], atol=1e-3)  # 0.12 computed in float16


def test_the_hierarchy_speaks_of_labels_as_they_are_written(birds):
    (birds.parent / "hierarchy.txt").write_text("7 1\n5 1\n")
    annot = annotations(birds)
    assert annot.hierarchy.embed_labels([0]).tolist() == [[1, 0, 1]]
    assert annot._unq2orig_labels == {0: 5, 1: 7}


@pytest.mark.parametrize(
    ("kind", "count", "counts"),
    [
        ("oversample", 4, [6, 4]),
        ("oversample", -1, [6, 6]),
        ("undersample", 3, [3, 2]),
        ("undersample", -1, [2, 2]),
    ],
)
def test_sampling_evens_out_shuffled_epochs(birds, kind, count, counts):
    class Labels(SamplingMixin, AnnotationsReadMixin):
        def get_example(self, i):
            return self._get("label", i)

    dataset = annotations(birds, "GLOBAL").new_dataset(
        "train", Labels, sampling_type=SamplingType[kind], sampling_count=count
    )
    for shuffle, expected in ((True, counts), (False, [6, 2])):
        iterator, batches = dataset.new_iterator(n_jobs=0, batch_size=3, shuffle=shuffle)
        labels = np.concatenate([next(iterator) for _ in range(batches)])
        assert (np.bincount(labels).tolist(), iterator.epoch) == (expected, 1)


def test_colour_jitter_means_the_same_in_both_channel_orders():
    image = old_weights.picture().transpose(2, 0, 1).astype(np.float32)
    np.random.seed(0)
    rgb = color_jitter(image, max_value=200)
    np.random.seed(0)
    bgr = color_jitter(image[::-1], max_value=200, channel_order="BGR")
    np.testing.assert_allclose(bgr[::-1], rgb, atol=1e-3, strict=True)
    assert (rgb.dtype, rgb.max()) == (np.float32, 200)
    assert abs(rgb - image.clip(0, 200)).mean() > 1
