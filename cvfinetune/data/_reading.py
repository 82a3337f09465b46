"""From a path or a data.yml entry to annotations: which layout it has, and its splits."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

from cvfinetune.data._annotations import Annotations, Role, Sample, check_splits
from cvfinetune.data._config import ANNOTATION_TYPES, DatasetEntry
from cvfinetune.data._file_list import read_file_list
from cvfinetune.data._folders import images_by_class, subfolders
from cvfinetune.data._table import read_table
from cvfinetune.errors import UserError, first_few, nearest

logger = logging.getLogger(__name__)

Source = DatasetEntry | str | os.PathLike[str]
_ROLES = {"train": Role.TRAIN, "training": Role.TRAIN}
_ROLES |= {"val": Role.VAL, "valid": Role.VAL, "validation": Role.VAL, "test": Role.TEST}


def read_annotations(source: Source) -> Annotations:
    """Read labelled photos, and check that they can be trained on. No image is opened.

    Args:
        source: An entry of data.yml, a folder with images.txt or with train/ and val/, or a CSV
            of path and label, all of whose photos train.
    """
    return read_for_training(source if isinstance(source, DatasetEntry) else _entry_at(source))


def read_for_training(source: Source, **columns: str | None) -> Annotations:
    """`read_photos`, checked. Test photos of classes that nothing trains are left out."""
    annotations = read_photos(source, **columns)
    entry, names = annotations.entry, annotations.class_names
    check_splits(annotations, entry.root)
    if (found := len(names)) != annotations.n_classes:
        stated = f"{entry.origin or 'its entry'} says n_classes: {annotations.n_classes}"
        if found > annotations.n_classes:
            raise UserError(f"{entry.root} has {found} classes, but {stated}. Correct one of them.")
        logger.warning("%s has only %d classes, and %s.", entry.root, found, stated)
    if isinstance(source, DatasetEntry):
        return annotations
    known = len(trained_classes([photo.label for photo in annotations.photos(Role.TRAIN)], source))
    if names[known:]:
        logger.warning("Test photos of unknown classes are left out: %s.", first_few(names[known:]))
        annotations = annotations.without(
            uuid for uuid in annotations.uuids if annotations.label(uuid) >= known
        )
        annotations.class_names, annotations.n_classes = names[:known], known
    return annotations


def trained_classes(labels: list[str], source: object) -> list[str]:
    """The different labels, sorted. Fewer than two are an error."""
    if len(names := sorted(set(labels))) < 2:
        found = f"only one class, {names[0]!r}" if names else "no photos"
        raise UserError(
            f"{source} has {found}. A classifier needs at least two classes: a folder of photos "
            "for each, or a CSV of path and label."
        )
    return names


def read_photos(source: Source, **columns: Any) -> Annotations:
    """Read any layout. An entry states its own, and that of a path is found out.

    `columns` replace the entry's `path_column`, `label_column` and `group_column`.
    """
    entry = source if isinstance(source, DatasetEntry) else _entry_at(source)
    entry = dataclasses.replace(entry, **{k: v for k, v in columns.items() if v is not None})
    root, kind = entry.root, entry.annotation_type
    if not root.exists():
        advice = "Give class folders, or a CSV of path and label."
        if entry.origin:
            advice = f"Put the data there, or correct BASE_DIR, DATA_DIR or {entry.origin}."
        raise UserError(f"{root} does not exist. {advice}")
    if kind not in (None, *ANNOTATION_TYPES):
        raise UserError(f"Unknown annotation_type {kind!r}. {nearest(kind, ANNOTATION_TYPES)}")

    if not root.is_dir():
        annotations = _read_splits(entry, root.parent, {Role.TRAIN: root.name})
    elif kind == "FILE_LIST" or (kind is None and (root / "images.txt").exists()):
        _refuse_columns(entry)
        annotations = read_file_list(entry)
        annotations.split_names = {Role.TRAIN: "train", Role.VAL: "val"}
    else:
        splits = _stated_splits(entry) if isinstance(source, DatasetEntry) else _found_splits(root)
        annotations = _read_splits(entry, root, splits)
    annotations.entry = entry
    return annotations


def _entry_at(path: str | os.PathLike[str]) -> DatasetEntry:
    return DatasetEntry(Path(os.path.expanduser(path)))


def _stated_splits(entry: DatasetEntry) -> dict[Role, str]:
    if entry.annotation_type is None and not os.path.exists(entry.root / entry.train_images):
        raise UserError(f"{entry.root} has neither images.txt nor a folder {entry.train_images!r}.")
    if entry.train_images == entry.val_images:
        raise UserError(f"{entry.origin or entry.root}: train_images and val_images are the same.")
    return {Role.TRAIN: entry.train_images, Role.VAL: entry.val_images}


def _found_splits(root: Path) -> dict[Role, str]:
    present = subfolders(root)
    candidates = [name for name in present if name.lower() in _ROLES]
    splits: dict[Role, str] = {}
    for name in sorted(candidates, key=lambda name: list(_ROLES).index(name.lower())):
        if subfolders(root / name):
            splits.setdefault(_ROLES[name.lower()], name)
    if not splits or (len(candidates) == 1 < len(present)):  # one "train" among others is a class
        return {Role.TRAIN: "."}
    if others := [name for name in present if name not in splits.values()]:
        logger.warning("%s: left out what is no split of classes: %s.", root, first_few(others))
    return splits if len(splits) > 1 else dict.fromkeys([Role.TRAIN], *splits.values())


def _read_splits(entry: DatasetEntry, root: Path, splits: dict[Role, str]) -> Annotations:
    """Each split is a folder of class folders, or a table."""
    if not any((root / name).is_file() for name in splits.values()):
        _refuse_columns(entry)
    rows: dict[str, tuple[str, Role, str]] = {}
    folders: set[str] = set()
    for role, name in splits.items():
        if (root / name).is_file():
            table = read_table(
                root / name, entry.path_column, entry.label_column, entry.group_column
            )
            listed = [(path_from(root, path), label, group) for path, label, group in table]
        else:
            by_class = images_by_class(root, name, f"{role.name.lower()}_images")
            listed = [(path, label, "") for label, paths in by_class.items() for path in paths]
            folders |= by_class.keys()
        for path, label, group in listed:
            if rows.setdefault(path, (label, role, group))[1] != role:
                raise UserError(f"{root / path} is in two splits. Remove it from {name}.")

    # By code point, as in torchvision, whose heads have their rows in that order.
    names = sorted({label for label, role, _ in rows.values() if role != Role.TEST})
    names += sorted({label for label, _, _ in rows.values()} - set(names))
    labels = {name: label for label, name in enumerate(names)}
    samples = {path: Sample(path, labels[row[0]], *row[1:]) for path, row in rows.items()}
    annotations = Annotations(root, samples, names, entry.n_classes)
    annotations.split_names = splits if len(splits) > 1 else {Role.TRAIN: str(entry.root)}
    annotations.empty_classes = sorted(folders - set(names))
    return annotations


def path_from(root: Path, path: Path) -> str:
    """Relative where it can be, so that a fingerprint stays when the photos move."""
    return (path.relative_to(root) if path.is_relative_to(root) else path.absolute()).as_posix()


def _refuse_columns(entry: DatasetEntry) -> None:
    if entry.group_column is not None:
        raise UserError(f"--group names a column of a CSV, and {entry.root} is a folder.")
    if entry.path_column is not None or entry.label_column is not None:
        raise UserError(
            f"--path_column and --label_column are for a CSV, and {entry.root} is a folder."
        )
