"""Which photos a run learnt from and was scored on, told by content so that they may move."""

import hashlib
import json
from collections import Counter

from cvfinetune._storage import RunFolder, write_text, write_yaml
from cvfinetune.data import Photo, decoding_threads
from cvfinetune.features import content_digest


def write_photo_record(
    folder: RunFolder, train: list[Photo], val: list[Photo], test: list[Photo]
) -> None:
    with decoding_threads() as threads:
        trained, validated, tested = (list(threads.map(_row, p)) for p in (train, val, test))
    everything = (Counter(trained) | Counter(validated)).elements()  # out of fold, a photo is both
    splits = {"all": list(everything) + tested, "val": validated, "test": tested}
    record = {name: _digest(rows) for name, rows in splits.items()}
    write_yaml(folder.photos, record | {"val_count": len(val), "test_count": len(test)})
    write_text(folder.trained, "".join(sorted(f"{content[:16]}\n" for content, _ in trained)))


def _row(photo: Photo) -> tuple[str, str]:
    return content_digest(photo.path), str(photo.label)


def _digest(rows: list[tuple[str, str]]) -> str:
    return hashlib.sha256(json.dumps(sorted(rows)).encode()).hexdigest()[:16]
