"""Wrong labels: each photo is judged by heads that learnt neither from it nor from a near-copy."""

import types
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from cvfinetune.data import Photo
from cvfinetune.features._cache import content_digest
from cvfinetune.features._folds import dealt, stratum_numbers
from cvfinetune.features._known import unit
from cvfinetune.models import Model
from cvfinetune.tasks import Doubt, LabelReview, Regularisation, as_words

_FOLDS, _TYPICAL = 5, 2
_CAUTIOUS = Regularisation(0.9, 300)  # a head that fits its labels closely learns the wrong ones


def review_labels(
    model: Model,
    photos: Sequence[Photo],
    targets: np.ndarray,
    features: np.ndarray,
    groups: np.ndarray,
) -> LabelReview:
    """`features` are frozen ones, `targets` are encoded, and `groups` are from `near_copies`."""
    names, paths = list(map(str, model.class_names or ())), [str(photo.path) for photo in photos]
    if targets.ndim > 1:
        return LabelReview([], {}, conflicts(photos))
    folds = dealt(groups, stratum_numbers(photos, targets, model.task), _FOLDS)
    logits, judged = _out_of_fold(model, features, targets, folds)
    scores, suggested = np.zeros(len(photos)), targets.copy()
    if judged.any():
        score = model.task.score(logits[judged], targets[judged], False)
        scores[judged], suggested[judged] = -np.expm1(-score.losses), score.logits.argmax(1)
    doubts = [
        Doubt(paths[n], photos[n].label, names[suggested[n]], float(scores[n]), scores[n] > 0.9)
        for n in np.argsort(-scores, kind="stable")
    ]
    typical = {}
    for row in np.unique(targets):
        own = np.flatnonzero(targets == row)
        closeness = unit(features[own]) @ unit(features[own].mean(0)) - scores[own]
        typical[names[row]] = [paths[n] for n in own[np.argsort(-closeness)[:_TYPICAL]]]
    return LabelReview(doubts, typical, conflicts(photos))


def conflicts(photos: Sequence[Photo]) -> list[list[tuple[str, str]]]:
    """The path and label of each copy, for the photos that are there under several labels."""
    copies = defaultdict(list)
    for photo in photos:
        copies[content_digest(photo.path)].append((str(photo.path), as_words(photo.label)))
    return [each for each in copies.values() if len({label for _, label in each}) > 1]


def _out_of_fold(
    model: Model, features: np.ndarray, targets: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Logits, and which photos have them: not those whose whole class is in their own fold."""
    logits = np.zeros((len(targets), model.n_classes), np.float32)
    judged = np.zeros(len(targets), bool)
    for fold in np.unique(folds):
        inside = folds == fold
        rows, learnt = np.unique(targets[~inside], return_inverse=True)
        if len(rows) < 2:
            continue
        like: Any = types.SimpleNamespace(
            task=model.task, n_classes=len(rows), feature_weights=model.feature_weights
        )
        head = model.task.heads(like, features[~inside], learnt, False).solved(_CAUTIOUS)
        outputs = head(features[inside])
        logits[inside] = outputs.min(1, keepdims=True)
        logits[np.ix_(inside, rows)] = outputs
        judged[inside] = np.isin(targets[inside], rows)
    return logits, judged
