"""Wrong labels: each photo is judged by heads that learnt neither from it nor from a near-copy."""

import types
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cvfinetune.data import Photo
from cvfinetune.features._cache import content_digest
from cvfinetune.features._folds import dealt, stratum_numbers
from cvfinetune.features._known import clusters, unit
from cvfinetune.models import Model
from cvfinetune.tasks import Doubt, LabelReview, Regularisation, as_words

_FOLDS, _TYPICAL, _NEIGHBOURS = 5, 2, 5
_CAUTIOUS = Regularisation(0.7, 300)  # a head that fits its labels closely learns the wrong ones
_PLAUSIBLE = 0.3  # a label's probability over the best one's, for it to teach the second round
# Odds under random mistakes that count as even, since people confuse the classes that a model does.
_EVEN_FOR_CLASSES, _EVEN = 0.03, 0.18
_VOTE = 0.3  # of the neighbours, beside the head


def review_labels(
    model: Model,
    photos: Sequence[Photo],
    targets: np.ndarray,
    features: np.ndarray,
    groups: np.ndarray,
) -> LabelReview:
    """`features` are frozen ones, `targets` are encoded, and `groups` are from `near_copies`."""
    names, paths = list(map(str, model.class_names or ())), [str(photo.path) for photo in photos]
    folds = dealt(groups, stratum_numbers(photos, targets, model.task), _FOLDS)
    judge, even = (_class_logits, _EVEN_FOR_CLASSES) if targets.ndim == 1 else (_logits, _EVEN)
    logits, is_judged = judge(model, features, targets, folds)
    doubts = [
        Doubt(path, photo.label, None, 0.0, False)
        for path, photo in zip(paths, photos, strict=True)
    ]
    odds = np.full(len(photos), -np.inf)
    if is_judged.any():
        odds[is_judged], suggested = model.task.doubts(logits[is_judged], targets[is_judged], names)
        for n, target in zip(np.flatnonzero(is_judged).tolist(), suggested, strict=True):
            score = float(np.exp(-np.logaddexp(0, np.log(even) - odds[n])))
            differs = target != photos[n].label
            doubts[n] = Doubt(paths[n], photos[n].label, target, score, differs and score > 0.5)
    typical, is_suspect = {}, np.array([doubt.suspect for doubt in doubts])
    for row in np.unique(targets) if targets.ndim == 1 else ():
        own = np.flatnonzero((targets == row) & ~is_suspect)
        if len(own):
            seen = features[own] * model.feature_weights
            closest = own[np.argsort(-unit(seen) @ seen.mean(0))]
            firsts = np.sort(np.unique(groups[closest], return_index=True)[1])
            typical[names[row]] = [paths[n] for n in closest[firsts[:_TYPICAL]]]
    order = np.argsort(-odds, kind="stable")
    return LabelReview([doubts[n] for n in order], typical, conflicts(photos))


def conflicts(photos: Sequence[Photo]) -> list[list[tuple[str, str]]]:
    """The path and label of each copy, for the photos that are there under several labels."""
    copies = defaultdict(list)
    for photo in photos:
        copies[content_digest(photo.path)].append((str(photo.path), as_words(photo.label)))
    return [each for each in copies.values() if len({label for _, label in each}) > 1]


def _logits(
    model: Model, features: np.ndarray, targets: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Out of fold, and which photos have them."""
    choices = model.task.heads.regularisations
    logits = np.zeros((len(choices), *targets.shape), np.float32)
    is_judged = np.full(len(folds), len(set(folds.tolist())) > 2)
    for fold in np.unique(folds[is_judged]):
        inside, taught = folds == fold, targets[folds != fold]
        heads = model.task.heads(model, features[~inside], taught, False)
        logits[:, inside] = [heads.solved(each)(features[inside]) for each in choices]
        is_untaught = np.ptp(taught, axis=0) == 0  # such as a label that only this fold has
        is_judged[inside] = (targets[inside] == taught[0])[:, is_untaught].all(1)

    def loss(each: np.ndarray) -> float:
        return model.task.score(each[is_judged], targets[is_judged], False).figures["loss"]

    return min(logits, key=loss) if is_judged.any() else logits[0], is_judged


def _class_logits(
    model: Model, features: np.ndarray, targets: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same in two rounds, of which the second learns only from plausible labels.

    A photo whose whole class is in its own fold cannot be judged.
    """
    logits, votes = np.zeros((2, len(targets), model.n_classes), np.float32)
    is_judged, teaches = np.zeros(len(targets), bool), np.ones(len(targets), bool)

    def by_folds() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        for fold in np.unique(folds):
            inside, outside = folds == fold, (folds != fold) & teaches
            rows, labels = np.unique(targets[outside], return_inverse=True)
            is_judged[inside] = np.isin(targets[inside], rows) & (len(rows) > 1)
            if len(rows) > 1:
                yield inside, features[outside], rows, labels

    def put(whole: np.ndarray, inside: np.ndarray, rows: np.ndarray, part: np.ndarray) -> None:
        whole[inside] = part.min(1, keepdims=True)
        whole[np.ix_(inside, rows)] = part

    def calibrated(scores: np.ndarray) -> np.ndarray:
        return scores / model.task.score(scores[is_judged], targets[is_judged], False).temperature

    for is_second in (False, True):
        for inside, x, rows, labels in by_folds():
            if is_second:
                put(votes, inside, rows, _votes(features[inside], x, labels, model.feature_weights))
            like: Any = types.SimpleNamespace(
                task=model.task, n_classes=len(rows), feature_weights=model.feature_weights
            )
            head = model.task.heads(like, x, labels, False).solved(_CAUTIOUS)
            put(logits, inside, rows, head(features[inside]))
        if not is_judged.any():
            return logits, is_judged
        logits = calibrated(logits)
        gaps = logits[np.arange(len(targets)), targets] - logits.max(1)
        is_plausible = (gaps > np.log(_PLAUSIBLE)) | ~is_judged
        # A class that is mostly doubted is small or hard, and would only be doubted more.
        shares = np.bincount(targets, is_plausible)[targets] / np.bincount(targets)[targets]
        teaches[:] = is_plausible | (shares <= 0.5)
    return (1 - _VOTE) * logits + _VOTE * calibrated(votes), is_judged


def _votes(asked: np.ndarray, x: np.ndarray, labels: np.ndarray, weights: Any) -> np.ndarray:
    """For each class, the mean cosine to its nearest examples, of which it has a bounded number."""
    centre, columns = x.mean(0), []
    asked = unit((asked - centre) * weights).astype(np.float32)
    for row in range(labels.max() + 1):
        examples = unit((clusters(x[labels == row], weights)[0] - centre) * weights)
        cosines = np.sort(asked @ examples.T.astype(np.float32), axis=1)
        columns.append(cosines[:, -_NEIGHBOURS:].mean(1))
    return np.stack(columns, 1)
