"""Photos as people keep them, with no data.yml: in folders, or listed in a table."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cvfinetune.data._annotations import Annotations
from cvfinetune.data._class_folders import _IMAGE_SUFFIXES, _children, _files, _images_by_class
from cvfinetune.data._config import DatasetEntry
from cvfinetune.data._file_list import read_file_list
from cvfinetune.data._table import Photo, read_table
from cvfinetune.errors import UserError, first_few

logger = logging.getLogger(__name__)

_SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "test")


class Split(NamedTuple):
    """Labelled photos. `class_names` include classes that have a folder, but no photo."""

    name: str
    photos: list[Photo]
    class_names: list[str]

    @classmethod
    def of(cls, name: str, photos: list[Photo]) -> "Split":
        return cls(name, photos, sorted({photo.label for photo in photos}))

    @property
    def is_training(self) -> bool:
        return Path(self.name).stem.lower().startswith("train")


def find_images(path: str | os.PathLike[str]) -> Iterator[str]:
    """The file itself, or the images at any depth below the folder, in the order of their names."""
    given = os.path.expanduser(path)
    if not os.path.isdir(given):
        yield given
        return
    others = []
    for child in _children(Path(given)):
        for name in _files(child, parents=(os.path.realpath(given),)):
            if name.lower().endswith(_IMAGE_SUFFIXES):
                yield os.path.join(given, os.path.normpath(name))
            else:
                others.append(name)
    if others:
        logger.warning("%s: left out what is no image: %s.", given, first_few(others))


def read_splits(
    source: DatasetEntry | str | os.PathLike[str],
    path_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
) -> list[Split]:
    """Read a CSV file, class folders, folders such as train/ and val/ of those, or a data set."""
    path = source.root if isinstance(source, DatasetEntry) else Path(source).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Give class folders, or a CSV of path and label.")
    if not path.is_dir():
        return [Split.of(str(path), read_table(path, path_column, label_column, group_column))]
    if group_column is not None:
        raise UserError(f"--group names a column of a CSV, and {path} is a folder.")
    if path_column is not None or label_column is not None:
        raise UserError(f"--path_column and --label_column are for a CSV, and {path} is a folder.")

    entry = source if isinstance(source, DatasetEntry) else DatasetEntry(path)
    if entry.annotation_type != "FOLDER" and (path / "images.txt").exists():
        annotations = read_file_list(entry)
        parts = {"train": annotations.train_uuids, "val": annotations.test_uuids}
        return [Split.of(name, listed_photos(annotations, uuids)) for name, uuids in parts.items()]
    if isinstance(source, DatasetEntry):
        folders = {"train": entry.train_images, "val": entry.val_images}
        return [_class_folders(name, path / folder) for name, folder in folders.items()]
    present = _subfolders(path)
    candidates = [name for name in present if name.lower() in _SPLIT_NAMES]
    names = [name for name in candidates if _subfolders(path / name)]
    # One "train" among other folders is a class.
    if names and (len(candidates) > 1 or candidates == present):
        if others := [name for name in present if name not in names]:
            logger.warning("%s: left out what is no split of classes: %s.", path, first_few(others))
        names.sort(key=lambda name: _SPLIT_NAMES.index(name.lower()))
        return [_class_folders(name, path / name) for name in names]
    return [_class_folders(str(path), path)]


def listed_photos(annotations: Annotations, uuids: Iterable[str]) -> list[Photo]:
    names = annotations.class_names
    return [Photo(annotations.image_path(uuid), names[annotations.label(uuid)]) for uuid in uuids]


def _subfolders(folder: Path) -> list[str]:
    return [child.name for child in _children(folder) if child.is_dir()]


def _class_folders(name: str, folder: Path) -> Split:
    class_names = sorted({unicodedata.normalize("NFC", name) for name in _subfolders(folder)})
    by_class = _images_by_class(folder, ".", "folder")
    photos = [Photo(folder / path, label) for label, paths in by_class.items() for path in paths]
    return Split(name, photos, class_names)
