"""Image files in folders."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from cvfinetune._storage import RunFolder
from cvfinetune.errors import UserError, first_few, nearest

logger = logging.getLogger(__name__)

# Pillow needs a plugin for HEIC. It is listed so that such photos are refused, not passed over.
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".gif", ".webp", ".avif"),
    *(".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
)
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def find_images(path: str | os.PathLike[str]) -> Iterator[str]:
    """The file itself, or the images at any depth below the folder, in the order of their names."""
    given = os.path.expanduser(path)
    if not os.path.isdir(given):
        yield given
        return
    others = []
    for child in _children(Path(given)):
        for name in _files(child, parents=(os.path.realpath(given),)):
            if is_image(name):
                yield os.path.join(given, os.path.normpath(name))
            else:
                others.append(name)
    if others:
        logger.warning("%s: left out what is no image: %s.", given, first_few(others))


def is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def subfolders(folder: Path) -> list[str]:
    return [child.name for child in _children(folder) if child.is_dir()]


def images_by_class(root: Path, split: str, key: str) -> dict[str, list[str]]:
    """Paths from `root`, for each class folder in `split`, which data.yml names as `key`."""
    folder = root / split
    if not os.path.isdir(folder):
        raise UserError(
            f"There is no folder {folder}. Create it, or name another as {key} in data.yml. "
            + nearest(split, subfolders(root))
        )
    classes: dict[str, list[str]] = {}
    left_out, classless = [], []
    for child in _children(folder):
        names = list(_files(child, parents=(os.path.realpath(folder),)))
        images = [f"{split}/{name}" for name in names if is_image(name)]
        left_out += [name for name in names or [f"{child.name}/"] if not is_image(name)]
        if child.is_dir():
            classes.setdefault(unicodedata.normalize("NFC", child.name), []).extend(images)
        else:
            classless += images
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
    # A run may lie among the photos, and its plots are no class.
    kept = [e for e in kept if not (e.is_dir() and RunFolder(e.path).has_record())]
    return sorted(kept, key=lambda entry: unicodedata.normalize("NFC", entry.name))
