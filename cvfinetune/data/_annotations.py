"""Labelled photos, whatever their layout on the disk."""

import copy
import enum
import hashlib
import json
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cvfinetune.data._config import DatasetEntry
from cvfinetune.errors import UserError, counted, first_few
from cvfinetune.tasks import Classification, Target, Task, names_in


class Role(enum.IntEnum):
    """What a photo is for. The values are part of fingerprints, and True and False fit."""

    VAL = 0
    TRAIN = 1
    TEST = 2


class Sample(NamedTuple):
    path: str  # from the image folder, with forward slashes
    label: Any  # a class's index, or for another task its target
    role: Role
    group: str = ""  # photos that share one stay on one side of a split


class Photo(NamedTuple):
    """A sample, spelt out."""

    path: Path
    label: Any  # a class's name, or for another task its target
    group: str = ""


class Annotations:
    """Labelled photos, each known by a string, its uuid. `read_annotations` reads them from files.

    Args:
        image_folder: Where relative paths begin.
        samples: For each uuid, `(path, label, is_train)`. A photo that does not train validates.
        class_names: A label is an index into this list.
        n_classes: The rows of a fresh head, if they are to be more than the names.
        task: By default one label for each photo. Under any other, a sample's label is its target:
            a number for each name that applies, such as `{"rust": 1}` or `{"age": 3.5}`.

    Attributes:
        uuids: All photos, in the order of the annotation files.
        train_uuids: Those that train.
        test_uuids: Those that validate.
        written_labels: For each class, the number that the annotation files give it.
        entry: What they were read from.
        files: The tables and annotation files that they were read from.
        tables: Only the tables.
        skipped: The bad images that `check_images` has left out.

    Examples:
        >>> samples = {"a": ("cat/1.jpg", 0, True), "b": ("cat/2.jpg", 0, False)}
        >>> photos = Annotations(Path("photos"), samples, ["cat", "dog"])
        >>> photos.train_uuids, photos.image_path("b").as_posix()
        (['a'], 'photos/cat/2.jpg')
    """

    def __init__(
        self,
        image_folder: Path,
        samples: Mapping[str, tuple[Any, ...]],
        class_names: Sequence[str],
        n_classes: int | None = None,
        *,
        task: Task | None = None,
    ) -> None:
        self.task = task or Classification()
        self.image_folder = Path(image_folder)
        self.class_names = list(class_names)
        self.n_classes = n_classes or len(class_names)
        self.written_labels = list(range(len(class_names)))
        self.entry = DatasetEntry(self.image_folder)
        self._take({uuid: _sample(*sample) for uuid, sample in samples.items()})
        # The splits that the layout has, even empty ones, as messages call them.
        self.split_names = {r: r.name.lower() for r in (Role.TRAIN, Role.VAL) if self.uuids_in(r)}
        self.empty_classes: list[str] = []  # they have a folder, but no photo
        self.files: list[Path] = []
        self.tables: list[Path] = []
        self.skipped: list[Path] = []

    def _take(self, samples: Mapping[str, Sample]) -> None:
        self._samples = samples
        self.uuids = list(samples)
        self.train_uuids, self.test_uuids = self.uuids_in(Role.TRAIN), self.uuids_in(Role.VAL)

    def _with(self, samples: Iterable[tuple[str, Sample]]) -> "Annotations":
        changed = copy.copy(self)
        changed._take(dict(samples))
        return changed

    def uuids_in(self, role: Role) -> list[str]:
        """The uuids of one split."""
        return [uuid for uuid, sample in self._samples.items() if sample.role == role]

    def photos(self, role: Role) -> list[Photo]:
        """The path, class name and group of each photo in one split."""
        return [
            Photo(self.image_path(uuid), self.target(uuid), sample.group)
            for uuid, sample in self._samples.items()
            if sample.role == role
        ]

    def image_path(self, uuid: str) -> Path:
        """The photo's file."""
        return file_in(self.image_folder, os.fspath(self._samples[uuid].path))

    def label(self, uuid: str) -> Any:
        """The photo's class, as an index into `class_names`. Under another task, its `target`."""
        return self._samples[uuid].label

    def target(self, uuid: str) -> Target:
        """The name of the photo's class, or under another task its pairs of name and number."""
        label = self.label(uuid)
        return label if isinstance(label, tuple) else self.class_names[label]

    def names_among(self, uuids: Iterable[str]) -> list[str]:
        """Those of `class_names` that these photos have."""
        present = {name for uuid in uuids for name in names_in(self.target(uuid))}
        return [name for name in self.class_names if name in present]

    def without(self, uuids: Iterable[str]) -> "Annotations":
        """A copy that lacks these images. Classes keep their labels."""
        dropped = set(uuids)
        return self._with(pair for pair in self._samples.items() if pair[0] not in dropped)

    def validating_on(self, uuids: Iterable[str]) -> "Annotations":
        """A copy in which these images validate, the other training images train, and no more."""
        held = set(uuids)
        return self._with(
            (uuid, sample._replace(role=Role.VAL) if uuid in held else sample)
            for uuid, sample in self._samples.items()
            if uuid in held or sample.role == Role.TRAIN
        )

    def summary(self) -> str:
        """What was understood: a line for each split, with its first classes and their counts."""
        lines = []
        for role, name in self.split_names.items():
            uuids = self.uuids_in(role)
            names, photos = self.names_among(uuids), counted(len(uuids), "photos")
            link = "in" if isinstance(self.task, Classification) else "with"
            lines.append(f"{name}: {photos} {link} {counted(len(names), self.task.noun)}")
            if names:
                described = self.task.describe(list(map(self.target, uuids)), names)
                lines[-1] += f": {first_few(described)}"
        return "\n".join(lines)

    def fingerprint(self) -> str:
        """A digest of class names, relative paths, labels and split. Pixels have no part in it."""
        digest = hashlib.sha256(json.dumps(self.class_names).encode())
        for path, label, role, _ in self._samples.values():
            line = unicodedata.normalize("NFC", f"{path}\0{label}\0{role:d}\0")
            digest.update(line.encode(errors="surrogatepass"))
        return digest.hexdigest()[:16]


def _sample(path: str, label: Any, *rest: Any) -> Sample:
    if isinstance(label, Mapping):
        label = tuple((name, float(value)) for name, value in label.items())
    return Sample(path, label, *rest)


def file_in(folder: Path, name: str) -> Path:
    """macOS stores an accent as a character of its own, and most editors do not."""
    if not name.isascii():
        for spelling in (name, *(unicodedata.normalize(f, name) for f in ("NFC", "NFD"))):
            if os.path.exists(folder / spelling):
                return folder / spelling
    return folder / name


def path_from(root: Path, path: Path) -> str:
    """Relative where it can be, so that a fingerprint stays when the photos move."""
    return (path.relative_to(root) if path.is_relative_to(root) else path.absolute()).as_posix()


def check_splits(annotations: Annotations, source: object) -> None:
    """Refuse an empty split, and a class that is validated but never trained."""
    train, test = annotations.train_uuids, annotations.test_uuids
    if not annotations.uuids:
        raise UserError(f"{source} has no photos. Give class folders, or a CSV of path and label.")
    if not train or (Role.VAL in annotations.split_names and not test):
        raise UserError(
            f"{source} has {len(train):,} training and {len(test):,} validation images. "
            "Neither split may be empty."
        )
    trained = set(annotations.names_among(train))
    if untrained := [name for name in annotations.names_among(test) if name not in trained]:
        raise UserError(
            f"{source} has {annotations.task.noun} that are only in the validation split: "
            f"{first_few(map(repr, untrained))}. Give them training images, or remove them."
        )
