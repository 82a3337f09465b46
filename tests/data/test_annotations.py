import gc
import shutil
import tracemalloc
import unicodedata

import pytest

from cvfinetune.data import DatasetEntry, read_annotations
from cvfinetune.errors import UserError

IMAGES = "a Möwe/one 1.jpg\nb Möwe/2.jpg\nc niño/3.jpg\nd niño/4.jpg\n"
OLD = {"images.txt": IMAGES, "labels.txt": "10\n10\n3\n3\n", "tr_ID.txt": "1\n0\n2\n0\n"}
CUB = {
    "images.txt": IMAGES,
    "image_class_labels.txt": "d 3\nc 3\nb 10\na 10\n",
    "train_test_split.txt": "b 0\na 1\nd 0\nc 1\n",
    "classes.txt": "3 el niño\n7 unused\n10 Große Möwe\n",
}


def write(root, files, encoding="utf-8"):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode(encoding))
    return root


def touch(root, *names):
    return write(root, dict.fromkeys(names, ""))


@pytest.mark.parametrize(("files", "names"), [(OLD, ["3", "10"]), (CUB, ["el niño", "Große Möwe"])])
def test_both_layouts(tmp_path, files, names):
    annotations = read_annotations(write(tmp_path, files))
    assert (annotations.class_names, annotations.n_classes) == (names, 2)
    assert [annotations.label(uuid) for uuid in annotations.uuids] == [1, 1, 0, 0]
    assert (annotations.train_uuids, annotations.test_uuids) == (["a", "c"], ["b", "d"])
    assert annotations.image_path("a") == tmp_path / "images/Möwe/one 1.jpg"


def test_cub_200_2011_as_downloaded(shared):
    annotations = read_annotations(shared / "data/cub200_annotations")
    assert (len(annotations.train_uuids), len(annotations.test_uuids)) == (5994, 5794)
    assert annotations.n_classes == 200
    assert annotations.class_names[annotations.label("11788")] == "200.Common_Yellowthroat"


@pytest.mark.parametrize("files", [OLD, CUB], ids=["old", "cub"])
@pytest.mark.parametrize(
    ("encoding", "old", "new"),
    [
        ("utf-8-sig", "\n", "\r\n"),
        ("utf-16", "\n", "\r\n"),
        ("cp1252", "/", "\\"),
        ("utf-8", "\n", " \t\n\n  "),
        ("utf-8", "a ", "a\t"),
        ("utf-8", "10\n", "1.000000000000000000e+01\n"),
        ("utf-8", "Möwe/one 1.jpg", '"./Möwe/one 1.jpg"'),
        ("utf-8", "ö", "o\u0308"),
    ],
)
def test_files_as_people_save_them(tmp_path, files, encoding, old, new):
    changed = {name: text.replace(old, new) for name, text in files.items()}
    result = read_annotations(write(tmp_path / "changed", changed, encoding))
    assert result.fingerprint() == read_annotations(write(tmp_path / "clean", files)).fingerprint()


def test_an_accent_is_found_as_macos_stores_it(tmp_path):
    touch(tmp_path, unicodedata.normalize("NFD", "images/Möwe/2.jpg"))
    assert read_annotations(write(tmp_path, OLD)).image_path("b").exists()


@pytest.mark.parametrize(
    ("layout", "name", "text", "message"),
    [
        (OLD, "labels.txt", "10\n10\n3\n", "4 images.*labels.txt has 3.*Line 4 of images.txt"),
        (OLD, "tr_ID.txt", "1\n0\n1\n0\n\n1\n", "Line 6 of tr_ID.txt"),
        (OLD, "labels.txt", "label\n10\n10\n3\n3\n", "labels.txt, line 1.*header"),
        (OLD, "labels.txt", "label\n10\n10\n3\n", "labels.txt, line 1.*header"),
        (OLD, "labels.txt", "10\n10\n3.5\n3\n", "labels.txt, line 3"),
        (OLD, "images.txt", "id path\n" + IMAGES, "images.txt.*line 1.*header"),
        (OLD, "images.txt", IMAGES.replace("c ", "a "), "images.txt, line 3.*'a'.*line 1"),
        (OLD, "images.txt", IMAGES.replace("b ", ""), "images.txt, line 2.*an id and a path"),
        (OLD, "tr_ID.txt", "1\n1\n1\n1\n", "4 training and 0 validation"),
        (OLD, "tr_ID.txt", "1\n0\n0\n0\n", "only in the validation split: '3'"),
        (CUB, "images.txt", "id path\n" + IMAGES, "images.txt.*line 1.*header"),
        (CUB, "image_class_labels.txt", "a 3\nb 3\nd 3\n", "images.txt, line 3.*'c'.*labels.txt"),
        (CUB, "image_class_labels.txt", "a 3\nb 3\nb 3\nd 3\n", "labels.txt, line 3.*line 2"),
        (CUB, "train_test_split.txt", "a 1\nb 0\nc 1\ne 0\n", "split.txt, line 4.*'e'"),
        (CUB, "train_test_split.txt", "a 1\nb 0\nc 2\nd 0\n", "split.txt, line 3.*1 for training"),
        (CUB, "classes.txt", "3 x\n", "labels.txt, line 4: label 10 is not in classes.txt"),
        (CUB, "classes.txt", "id name\n3 x\n10 y\n", "classes.txt, line 1"),
        ({}, "images.txt", IMAGES, "neither labels.txt nor image_class_labels.txt"),
        ({}, "notes.txt", "", "has no photos. Give class folders"),
    ],
)
def test_broken_files_are_refused_with_file_and_line(tmp_path, layout, name, text, message):
    with pytest.raises(UserError, match=message):
        read_annotations(write(tmp_path, layout | {name: text}))


def test_a_missing_folder_names_its_entry(tmp_path):
    with pytest.raises(UserError, match=r"nowhere.*DATASETS\.X"):
        read_annotations(DatasetEntry(tmp_path / "nowhere", origin="DATASETS.X"))


def test_n_classes_may_exceed_the_classes_found_but_not_fall_short(tmp_path, caplog):
    write(tmp_path, OLD)
    assert read_annotations(DatasetEntry(tmp_path, n_classes=5)).n_classes == 5
    assert "only 2 classes" in caplog.text
    with pytest.raises(UserError, match=r"has 2 classes.*n_classes: 1"):
        read_annotations(DatasetEntry(tmp_path, n_classes=1))


def test_the_test_fold_can_be_chosen(tmp_path):
    assert read_annotations(DatasetEntry(write(tmp_path, OLD), test_fold_id=2)).test_uuids == ["c"]
    with pytest.raises(UserError, match="test_fold_id"):
        read_annotations(DatasetEntry(write(tmp_path / "cub", CUB), test_fold_id=2))


def test_classes_with_one_name_stay_apart(tmp_path):
    write(tmp_path, CUB | {"classes.txt": "3 crane\n10 crane\n"})
    assert read_annotations(tmp_path).class_names == ["crane (3)", "crane (10)"]


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    first = read_annotations(write(tmp_path / "here", OLD))
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert read_annotations(tmp_path / "there").fingerprint() == first.fingerprint()
    changes = [
        {"images.txt": IMAGES.replace("2.jpg", "5.jpg")},
        {"labels.txt": "10\n3\n3\n3\n"},
        {"tr_ID.txt": "1\n1\n1\n0\n"},
        {"classes.txt": CUB["classes.txt"]},
    ]
    others = [read_annotations(write(tmp_path / str(i), OLD | c)) for i, c in enumerate(changes)]
    assert len({each.fingerprint() for each in [first, first.without(["b"]), *others]}) == 6


def test_memory_is_linear_in_the_lines(tmp_path):
    def peak(n):
        lines = {"images.txt": "{0} {0:09}.jpg", "labels.txt": "{1}", "tr_ID.txt": "{2}"}
        files = {
            name: "\n".join(line.format(i, i // 10, i % 2) for i in range(n))
            for name, line in lines.items()
        }
        write(tmp_path, files)
        gc.collect()  # empties the free lists, whose objects would go uncounted
        tracemalloc.start()
        read_annotations(tmp_path)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(10_000) < 12 * peak(1000)


def test_class_folders_share_one_name_map(tmp_path):
    touch(tmp_path, "train/a/1.jpg", "train/b/1.jpg", "train/c/1.jpg", "val/b/1.jpg", "val/c/1.jpg")
    annotations = read_annotations(tmp_path)
    assert annotations.class_names == ["a", "b", "c"]
    assert [annotations.label(uuid) for uuid in annotations.test_uuids] == [1, 2]
    assert annotations.image_path(annotations.test_uuids[0]) == tmp_path / "val/b/1.jpg"


def test_clutter_is_neither_class_nor_sample(tmp_path, caplog):
    images = ["train/a/1.JPG", "train/a/deeper/2.Png", "val/a/3.jpeg"]
    clutter = [".git/1.jpg", "__MACOSX/a/1.jpg", ".DS_Store", "a/Thumbs.db", "a/._1.jpg"]
    clutter += ["a/.ipynb_checkpoints/1.jpg", "a/@eaDir/1.jpg", "a/notes.txt", "docs/x.pdf"]
    touch(tmp_path, *images, *(f"train/{name}" for name in clutter))
    (tmp_path / "train/empty").mkdir()
    (tmp_path / "train/a/deeper/up").symlink_to("..")
    annotations = read_annotations(tmp_path)
    assert (annotations.class_names, annotations.uuids) == (["a"], images)
    assert "a/notes.txt, docs/x.pdf, empty/." in caplog.text


def test_numbered_folders_are_sorted_as_text_and_splits_can_be_renamed(tmp_path):
    touch(tmp_path, *(f"fit/{n}/x.png" for n in (1, 2, 10, 100)), "check/2/x.png")
    entry = DatasetEntry(tmp_path, "FOLDER", train_images="fit", val_images="check")
    annotations = read_annotations(entry)
    assert annotations.class_names == ["1", "10", "100", "2"]
    assert annotations.label("check/2/x.png") == 3


@pytest.mark.parametrize(
    ("others", "message"),
    [
        (["val/b/1.jpg"], "only in the validation split: 'b'"),
        (["val/a/notes.txt"], "1 training and 0 validation"),
        (["val/a/1.jpg", "val/2.jpg"], "in no class folder: val/2.jpg"),
    ],
)
def test_broken_class_folders(tmp_path, others, message):
    with pytest.raises(UserError, match=message):
        read_annotations(touch(tmp_path, "train/a/1.jpg", *others))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a/1.jpg", "valid/a/1.jpg"], "val_images.*Did you mean 'valid'"),
        (["a/1.jpg"], "neither images.txt nor a folder 'train'"),
    ],
)
def test_an_entry_states_its_splits(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        read_annotations(DatasetEntry(touch(tmp_path, *names)))
