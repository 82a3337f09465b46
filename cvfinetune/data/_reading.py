"""From a data.yml entry to checked annotations."""

import logging
import os
from pathlib import Path

from cvfinetune.data._annotations import Annotations, check_splits
from cvfinetune.data._class_folders import read_class_folders
from cvfinetune.data._config import DatasetEntry
from cvfinetune.data._file_list import read_file_list
from cvfinetune.errors import UserError, nearest

logger = logging.getLogger(__name__)

_READERS = {"FILE_LIST": read_file_list, "FOLDER": read_class_folders}


def read_annotations(source: DatasetEntry | str | os.PathLike[str]) -> Annotations:
    """Read a data.yml entry, or a bare annotation folder. No image is opened."""
    if not isinstance(source, DatasetEntry):
        source = DatasetEntry(Path(os.path.expanduser(source)))
    root = source.root
    if not os.path.isdir(root):
        advice = f" Put the data there, or correct BASE_DIR, DATA_DIR or {source.origin}."
        raise UserError(f"There is no folder {root}.{advice if source.origin else ''}")
    annotation_type = source.annotation_type or _type_of(source)
    if annotation_type not in _READERS:
        advice = nearest(annotation_type, _READERS)
        raise UserError(f"Unknown annotation_type {annotation_type!r}. {advice}")

    annotations = _READERS[annotation_type](source)
    annotations.entry = source
    check_splits(annotations, root)
    if (found := len(annotations.class_names)) != annotations.n_classes:
        stated = f"{source.origin or 'its entry'} says n_classes: {annotations.n_classes}"
        if found > annotations.n_classes:
            raise UserError(f"{root} has {found} classes, but {stated}. Correct one of the two.")
        logger.warning("%s has only %d classes, and %s.", root, found, stated)
    return annotations


def _type_of(entry: DatasetEntry) -> str:
    if os.path.exists(entry.root / "images.txt"):
        return "FILE_LIST"
    if os.path.exists(entry.root / entry.train_images):
        return "FOLDER"
    raise UserError(f"{entry.root} has neither images.txt nor a folder {entry.train_images!r}.")
