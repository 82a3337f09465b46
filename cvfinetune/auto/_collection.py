"""The photos of a `fit`, checked, in an order that only their content decides."""

import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cvfinetune.auto._request import Request
from cvfinetune.data import Annotations
from cvfinetune.data._annotations import Sample
from cvfinetune.data._images import skipped_images
from cvfinetune.data._photos import Split, read_splits
from cvfinetune.data._table import Photo
from cvfinetune.errors import UserError, first_few
from cvfinetune.features._cache import content_digest
from cvfinetune.inference._evaluation import by_acquaintance, split_to_score

_logger = logging.getLogger(__name__)
_UNEQUAL = 4  # the largest class over the smallest


class Collection:
    """`photos` train or validate. `given_val` marks the latter, if the user has named them.

    Attributes:
        test: The photos that are only scored, less those of `unknown` classes and the `unreadable`.
    """

    def __init__(self, request: Request) -> None:
        self._skip_bad = bool(request.skip_bad_images)

        def columns(path: str) -> tuple[str | None, str | None]:
            """They are for whichever is a CSV, and are refused if neither is."""
            has_table = any(map(os.path.isfile, [request.photos, request.test or ""]))
            skipped = has_table and not os.path.isfile(path)
            return (None, None) if skipped else (request.path_column, request.label_column)

        splits = read_splits(request.photos, *columns(request.photos), request.group)
        train, val, test = _roles(splits, request)
        if request.test:
            test = split_to_score(request.test, *columns(request.test))
        if val and request.val_fraction:
            raise UserError(f"--val_fraction has no effect, since {val.name}/ validates.")

        trained = self._readable(train.photos)
        self.class_names = _class_names(train, trained, request.photos)
        rows = {name: row for row, name in enumerate(self.class_names)}
        validated = self._readable(val.photos) if val else []
        if val and not validated:
            raise UserError(f"There are no photos in {val.name}/. Fill it, or remove it.")
        if strangers := sorted({photo.label for photo in validated} - rows.keys()):
            raise UserError(
                f"{request.photos} has classes that are only in the validation split: "
                f"{first_few(map(repr, strangers))}. Give them training photos, or remove them."
            )
        self.photos = trained + validated
        self.labels = np.array([rows[photo.label] for photo in self.photos])
        self.given_val = [False] * len(trained) + [True] * len(validated) if val else None

        self.test_name = test.name if test else ""
        known, self.unknown = by_acquaintance(test, rows) if test else ([], {})
        self.test = self._readable(known)
        self.unreadable = sorted(str(photo.path) for photo in set(known) - set(self.test))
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

    def annotations(self, is_val: Sequence[bool]) -> Annotations:
        rows = zip(self.paths, self.labels.tolist(), is_val, strict=True)
        samples = {str(n): Sample(str(p), label, not val) for n, (p, label, val) in enumerate(rows)}
        return Annotations(Path(), samples, self.class_names)

    def _readable(self, photos: list[Photo]) -> list[Photo]:
        bad = skipped_images([photo.path for photo in photos], self._skip_bad)
        photos = [photo for n, photo in enumerate(photos) if n not in bad]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            digests = threads.map(content_digest, (photo.path for photo in photos))
            ordered = sorted(
                (p.label, digest, p) for p, digest in zip(photos, digests, strict=True)
            )
        return [photo for _, _, photo in ordered]


def _roles(splits: list[Split], request: Request) -> tuple[Split, Split | None, Split | None]:
    if len(splits) == 1:
        return splits[0], None, None
    train, val, test = (
        [split for split in splits if split.name.lower().startswith(prefix)]
        for prefix in ("train", "val", "test")
    )
    if len(train) != 1 or len(val) > 1 or len(test) > 1:
        raise UserError(
            f"{request.photos} has the splits {first_few(split.name for split in splits)}. "
            "fit takes one train/, and at most one val/ and one test/."
        )
    if test and request.test:
        _logger.warning("%s: %s/ is left out in favour of --test.", request.photos, test[0].name)
    scored = [split._replace(name=os.path.join(request.photos, split.name)) for split in test]
    return train[0], next(iter(val), None), next(iter(scored), None)


def _class_names(split: Split, photos: list[Photo], source: str) -> list[str]:
    names = sorted({photo.label for photo in photos})
    if len(names) < 2:
        found = f"only one class, {names[0]!r}" if names else "no photos"
        raise UserError(
            f"{source} has {found}. A classifier needs at least two classes: a folder of photos "
            "for each, or a CSV of path and label."
        )
    if empty := sorted(set(split.class_names) - set(names)):
        _logger.warning("Classes that are left out, having no photo: %s.", first_few(empty))
    return names


def _point_out_copies(kind: str, photos: list[Photo], seen: list[Photo]) -> None:
    digests = {content_digest(photo.path) for photo in seen} if photos else set()
    if copies := [photo.path for photo in photos if content_digest(photo.path) in digests]:
        _logger.warning(
            "The %s score may flatter: %d of its photos are copies of some that fit learns from, "
            "such as %s.",
            *(kind, len(copies), copies[0]),
        )
