"""FOLDER annotations: train/<class>/ and val/<class>/."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from cvfinetune.data._annotations import Annotations, Sample
from cvfinetune.data._config import DatasetEntry
from cvfinetune.errors import UserError, first_few, nearest

logger = logging.getLogger(__name__)

# Pillow needs a plugin for HEIC. It is listed so that such photos are refused, not passed over.
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".gif", ".webp", ".avif"),
    *(".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
)
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def read_class_folders(entry: DatasetEntry) -> Annotations:
    if entry.train_images == entry.val_images:
        raise UserError(f"{entry.origin or entry.root}: train_images and val_images are the same.")
    train = _images_by_class(entry.root, entry.train_images, "train_images")
    val = _images_by_class(entry.root, entry.val_images, "val_images")
    # By code point, as in 0.12 and torchvision, whose heads have their rows in that order.
    names = sorted(train.keys() | val.keys())
    samples = {
        path: Sample(path, label, split is train)
        for split in (train, val)
        for label, name in enumerate(names)
        for path in split.get(name, ())
    }
    return Annotations(entry.root, samples, names, entry.n_classes)


def _images_by_class(root: Path, split: str, key: str) -> dict[str, list[str]]:
    folder = root / split
    if not os.path.isdir(folder):
        others = [child.name for child in _children(root) if child.is_dir()]
        raise UserError(
            f"There is no folder {folder}. Create it, or name another as {key} in data.yml. "
            + nearest(split, others)
        )
    classes: dict[str, list[str]] = {}
    left_out, classless = [], []
    for child in _children(folder):
        names = list(_files(child, parents=(os.path.realpath(folder),)))
        images = [f"{split}/{name}" for name in names if name.lower().endswith(_IMAGE_SUFFIXES)]
        left_out += [name for name in names if not name.lower().endswith(_IMAGE_SUFFIXES)]
        if not child.is_dir():
            classless += images
        elif images:
            classes.setdefault(unicodedata.normalize("NFC", child.name), []).extend(images)
        elif not names:
            left_out.append(f"{child.name}/")
    if classless:
        raise UserError(f"{root} has images that are in no class folder: {first_few(classless)}.")
    if left_out:
        logger.warning("%s: left out what is no image: %s.", folder, first_few(left_out))
    return classes


def _files(entry: os.DirEntry[str], parents: tuple[str, ...]) -> Iterator[str]:
    """The file, or all files below the folder, as paths that begin with its name."""
    if not entry.is_dir():
        yield entry.name
    elif (real := os.path.realpath(entry)) not in parents:  # a link may lead back up
        for child in _children(entry):
            yield from (f"{entry.name}/{name}" for name in _files(child, (*parents, real)))


def _children(folder: os.PathLike[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _CLUTTER]
    except OSError as error:
        raise UserError(f"Cannot read {os.fspath(folder)}: {error.strerror}.") from error
    # A run of `fit` may lie among the photos, and its plots are no class.
    kept = [e for e in kept if not (e.is_dir() and os.path.isfile(os.path.join(e, "fit.yml")))]
    return sorted(kept, key=lambda entry: unicodedata.normalize("NFC", entry.name))
