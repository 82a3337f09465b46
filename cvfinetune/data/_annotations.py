"""Which images a data set has, with their classes and their split."""

import copy
import hashlib
import json
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cvfinetune.data._config import DatasetEntry
from cvfinetune.errors import UserError, first_few


class Sample(NamedTuple):
    path: str  # below the image folder, with forward slashes
    label: int
    is_train: bool


class Annotations:
    """The images of a data set, each known by a string, its uuid. See `read_annotations`.

    Attributes:
        class_names: A label is an index into this list.
        n_classes: What data.yml says, which may be more than there are names.
        uuids, train_uuids, test_uuids: Lists, in the order of the annotation files.
        written_labels: For each class, the number that the annotation files give it.
        entry: What they were read from.
    """

    def __init__(
        self,
        image_folder: Path,
        samples: Mapping[str, Sample],
        class_names: Sequence[str],
        n_classes: int | None = None,
    ) -> None:
        self.image_folder = image_folder
        self.class_names = list(class_names)
        self.n_classes = n_classes or len(class_names)
        self.written_labels = list(range(len(class_names)))
        self.entry = DatasetEntry(image_folder)
        self._take(samples)

    def _take(self, samples: Mapping[str, Sample]) -> None:
        self._samples = samples
        self.uuids = list(samples)
        self.train_uuids = [uuid for uuid, sample in samples.items() if sample.is_train]
        self.test_uuids = [uuid for uuid, sample in samples.items() if not sample.is_train]

    def image_path(self, uuid: str) -> Path:
        name = self._samples[uuid].path
        if not name.isascii():
            # macOS stores an accent as a character of its own, and most editors do not.
            for spelling in (name, *(unicodedata.normalize(f, name) for f in ("NFC", "NFD"))):
                if os.path.exists(self.image_folder / spelling):
                    return self.image_folder / spelling
        return self.image_folder / name

    def label(self, uuid: str) -> int:
        return self._samples[uuid].label

    def without(self, uuids: Iterable[str]) -> "Annotations":
        """A copy that lacks these images. Classes keep their labels."""
        dropped = set(uuids)
        rest = copy.copy(self)
        rest._take({uuid: sample for uuid, sample in self._samples.items() if uuid not in dropped})
        return rest

    def validating_on(self, uuids: Iterable[str]) -> "Annotations":
        """A copy in which these training images take the place of the test images."""
        held, resplit = set(uuids), copy.copy(self)
        train = ((uuid, self._samples[uuid]) for uuid in self.train_uuids)
        resplit._take({uuid: sample._replace(is_train=uuid not in held) for uuid, sample in train})
        return resplit

    def fingerprint(self) -> str:
        """A digest of class names, relative paths, labels and split. Pixels have no part in it."""
        digest = hashlib.sha256(json.dumps(self.class_names).encode())
        for path, label, is_train in self._samples.values():
            line = unicodedata.normalize("NFC", f"{path}\0{label}\0{is_train:d}\0")
            digest.update(line.encode(errors="surrogatepass"))
        return digest.hexdigest()[:16]


def check_splits(annotations: Annotations, source: object) -> None:
    """Refuse an empty split, and a class that is validated but never trained."""
    train, test = annotations.train_uuids, annotations.test_uuids
    if not train or not test:
        raise UserError(
            f"{source} has {len(train):,} training and {len(test):,} validation images. "
            "Neither split may be empty."
        )
    untrained = set(map(annotations.label, test)) - set(map(annotations.label, train))
    if untrained:
        names = first_few(repr(annotations.class_names[label]) for label in sorted(untrained))
        raise UserError(
            f"{source} has classes that are only in the validation split: {names}. "
            "Give them training images, or remove them."
        )
