"""`check --labels`: what `fit` finds out about labels, without a run."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import chainer

from cvfinetune import kernels
from cvfinetune._ranks import world
from cvfinetune._seeding import globals_restored
from cvfinetune._storage import csv_rows
from cvfinetune.auto._arithmetic import cpu_precision, gpu_precision
from cvfinetune.auto._collection import in_order
from cvfinetune.auto._job import backbone
from cvfinetune.auto._looks import own_features
from cvfinetune.auto._shape import Shapes
from cvfinetune.data import Photo, Role, find_value_range
from cvfinetune.errors import UserError
from cvfinetune.features import Features, near_copies, review_labels
from cvfinetune.finetuner import select_device
from cvfinetune.options import FitOptions
from cvfinetune.tasks import LabelReview, Task

_COLUMNS = "path", "label", "suggested", "score", "suspect"


def review_photos(photos: list[Photo], task: Task, asked: FitOptions) -> LabelReview:
    """With the features that `fit` begins with, so that the cache serves both."""
    labels = [photo.label for photo in photos]
    if len(set(labels)) < 2:
        raise UserError("--labels needs readable photos with at least two different labels.")
    photos, names = in_order(photos), task.names(labels)
    task, paths = task.for_training(labels, names), [photo.path for photo in photos]
    rows = {name: row for row, name in enumerate(names)}
    targets = task.encode([task.truth(photo.label, rows) for photo in photos])
    precisions = []
    if asked.gpu >= 0:
        kernels.require_gpu(asked.gpu)
        precisions = [gpu_precision(asked, None, asked.gpu)]
    device = select_device(asked.for_training(), world(), *precisions)
    with chainer.using_device(device), globals_restored():
        found = None if asked.value_range else find_value_range(paths)
        model = backbone(asked, names, task, found).to_device(device)
        shapes = Shapes(model, paths, square=False)
        size = model.preprocessing.size if asked.input_size else shapes.at(shapes.own)
        model.preprocessing = dataclasses.replace(model.preprocessing, size=size, framing="squash")
        model.set_maximum(bool(model.maximum_width))
        precisions = precisions or [cpu_precision(asked, None, model, paths)]
        with kernels.using_precision(precisions[0], device.xp):
            features = Features(model, model.feature_stage, progress=True).stack(paths)
    features = own_features(model, features)
    model.set_maximum(False)
    return review_labels(model, photos, targets, features, near_copies(photos, features, task))


def write_doubts(
    path: Path, review: LabelReview, task: Task, listed: Sequence[tuple[Photo, Role]]
) -> None:
    """A table for `fit`, which also keeps the photos' splits and groups if they have any."""
    splits = {str(photo.path): role.name.lower() for photo, role in listed}
    groups = {str(photo.path): photo.group for photo, _ in listed}
    more = {"split": splits} if len(set(splits.values())) > 1 else {}
    more |= {"group": groups} if any(groups.values()) else {}
    with csv_rows(path, *_COLUMNS, *more) as write:
        for file, label, suggested, score, suspect in review.doubts:
            cells = task.as_cell(label), "" if suggested is None else task.as_cell(suggested)
            kept = (column[file] for column in more.values())
            write(str(Path(file).absolute()), *cells, score, int(suspect), *kept)
