"""--val_fraction: validation on a part of the training images."""

from pathlib import Path

from cvfinetune.data import Annotations
from cvfinetune.data._photos import listed_photos
from cvfinetune.data._table import Photo
from cvfinetune.features import Features
from cvfinetune.features._holdout import Holdout, hold_out
from cvfinetune.models import Model
from cvfinetune.options import Options


class HeldOut:
    """Which of the training images of `whole` validate."""

    def __init__(self, whole: Annotations, holdout: Holdout) -> None:
        self._whole, self._holdout = whole, holdout
        pairs = zip(whole.train_uuids, holdout.is_held, strict=True)
        self.uuids = [uuid for uuid, is_held in pairs if is_held]

    @classmethod
    def drawn(cls, whole: Annotations, model: Model, options: Options) -> "HeldOut":
        """The model's features tell which images are alike."""
        photos = _photos(whole)
        features = Features(model, model.stages()[-2].name, progress=not options.no_progress)
        vectors = features.stack([photo.path for photo in photos])
        fraction, seed = options.val_fraction or 0, options.seed or 0
        return cls(whole, hold_out(photos, vectors, fraction, seed))

    @classmethod
    def saved(cls, whole: Annotations, uuids: list[str]) -> "HeldOut":
        held, train = set(uuids), whole.train_uuids
        return cls(whole, Holdout([uuid in held for uuid in train], [None] * len(train)))

    def write(self, path: Path) -> None:
        self._holdout.write(path, _photos(self._whole))


def _photos(annotations: Annotations) -> list[Photo]:
    return listed_photos(annotations, annotations.train_uuids)
