"""The photos of a `fit`, checked, in an order that only their content decides."""

import hashlib
import json
import logging
import os
from collections import Counter
from pathlib import Path

import numpy as np

from cvfinetune.data import (
    Annotations,
    Photo,
    Role,
    check_images,
    check_splits,
    decoding_threads,
    path_from,
    read_photos,
    skipped_images,
    trained_classes,
)
from cvfinetune.errors import UserError, first_few
from cvfinetune.features import content_digest
from cvfinetune.inference import by_acquaintance, split_to_score
from cvfinetune.options import FitOptions

_logger = logging.getLogger(__name__)
_UNEQUAL = 4  # the largest class over the smallest


class Collection:
    """`photos` train or validate. `given_val` marks the latter, if the user has named them.

    Attributes:
        test: The photos that are only scored, less those of `unknown` classes and the `unreadable`.
    """

    def __init__(self, asked: FitOptions) -> None:
        def columns(path: str) -> dict[str, str | None]:
            """They are for whichever is a CSV, and are refused if neither is."""
            has_table = any(map(os.path.isfile, [asked.photos, asked.test or ""]))
            given = {"path_column": asked.path_column, "label_column": asked.label_column}
            return {} if has_table and not os.path.isfile(path) else given

        source = read_photos(asked.photos, **columns(asked.photos), group_column=asked.group)
        self._root, val = source.image_folder, source.split_names.get(Role.VAL)
        self.test_name = os.path.join(asked.photos, source.split_names.get(Role.TEST, ""))
        test = source.photos(Role.TEST)
        if asked.test:
            if test:
                _logger.warning("%s is left out in favour of --test.", self.test_name)
            self.test_name, test = split_to_score(asked.test, **columns(asked.test))
        if val and asked.val_fraction:
            raise UserError(f"--val_fraction has no effect, since {val}/ validates.")

        check_splits(source, asked.photos)
        learnt = check_images(
            source.validating_on(source.test_uuids), skip_bad=asked.skip_bad_images
        )
        trained, validated = (_in_order(learnt.photos(role)) for role in (Role.TRAIN, Role.VAL))
        self.class_names = trained_classes([photo.label for photo in trained], asked.photos)
        rows = {name: row for row, name in enumerate(self.class_names)}
        named = {*source.empty_classes, *(photo.label for photo in source.photos(Role.TRAIN))}
        if empty := sorted(named - rows.keys()):
            _logger.warning("Classes that are left out, having no photo: %s.", first_few(empty))
        self.photos = trained + validated
        self.labels = np.array([rows[photo.label] for photo in self.photos])
        self.given_val = [False] * len(trained) + [True] * len(validated) if val else None

        known, self.unknown = by_acquaintance(self.test_name, test, rows) if test else ([], {})
        bad = skipped_images([photo.path for photo in known], asked.skip_bad_images)
        self.test = _in_order([photo for n, photo in enumerate(known) if n not in bad])
        self.unreadable = sorted(str(known[n].path) for n in bad)
        _point_out_copies("validation", validated, trained)
        _point_out_copies("test", self.test, self.photos)
        counts = Counter(photo.label for photo in trained).values()
        self.is_unequal = max(counts) >= _UNEQUAL * min(counts)

    @property
    def paths(self) -> list[Path]:
        return [photo.path for photo in self.photos]

    def fingerprint(self) -> str:
        """Of content, labels and groups, so the photos may move."""
        rows = [
            list(map(content_digest, self.paths)),
            [photo[1:] for photo in self.photos],
            self.given_val,
        ]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]

    def annotations(self, is_val: np.ndarray) -> Annotations:
        rows = zip(self.paths, self.labels.tolist(), is_val, strict=True)
        samples = {
            str(n): (path_from(self._root, path), label, not val)
            for n, (path, label, val) in enumerate(rows)
        }
        return Annotations(self._root, samples, self.class_names)


def _in_order(photos: list[Photo]) -> list[Photo]:
    with decoding_threads() as threads:
        digests = threads.map(content_digest, (photo.path for photo in photos))
        ordered = sorted((p.label, digest, p) for p, digest in zip(photos, digests, strict=True))
    return [photo for _, _, photo in ordered]


def _point_out_copies(kind: str, photos: list[Photo], seen: list[Photo]) -> None:
    digests = {content_digest(photo.path) for photo in seen} if photos else set()
    if copies := [photo.path for photo in photos if content_digest(photo.path) in digests]:
        _logger.warning(
            "The %s score may flatter: %d of its photos are copies of some that fit learns from, "
            "such as %s.",
            *(kind, len(copies), copies[0]),
        )
