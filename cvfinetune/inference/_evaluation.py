"""Scores on labelled photos."""

import logging
import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cvfinetune._storage import RunFolder
from cvfinetune.data import DataConfig, Photo, Role, Source, read_photos
from cvfinetune.errors import UserError, first_few, nearest
from cvfinetune.runs import Run

_logger = logging.getLogger(__name__)
NO_CLASS = "(no class)"
_BINS = 15


class Outcome(NamedTuple):
    """One photo. `predicted` is None where a row of the head won that no class has."""

    path: str
    label: str
    predicted: str | None
    probability: float
    label_probability: float
    in_top5: bool


class ClassScore(NamedTuple):
    """Precision is None for a class that is never predicted, and recall for one with no photos."""

    photos: int
    precision: float | None
    recall: float | None
    f1: float


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Plain results. Print it for a summary; `cvfinetune.report.write_report` makes a page of it.

    Attributes:
        model: The architecture and input size, in words.
        weights: Where the weights came from.
        photos: What was scored, in words.
        class_names: The model's classes.
        outcomes: For each photo its `path`, `label`, `predicted` class and `probability`.
        unreadable: The files that were skipped.
        unknown: The number of photos in each class that the model lacks. They are in no score.
        log: The rows of the run's log, if the weights came from a run.
        trials: What `fit` tried, if the run is one of its.
    """

    model: str
    weights: str
    photos: str
    class_names: list[str]
    outcomes: list[Outcome]
    unknown: dict[str, int] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    log: list[dict[str, Any]] = field(default_factory=list)
    trials: list[dict[str, Any]] = field(default_factory=list)

    @property
    def confusion(self) -> Counter[tuple[str, str | None]]:
        """The number of photos by label and prediction."""
        return Counter((outcome.label, outcome.predicted) for outcome in self.outcomes)

    @property
    def per_class(self) -> dict[str, ClassScore]:
        """The classes that have photos or are predicted."""
        photos = Counter(outcome.label for outcome in self.outcomes)
        predicted = Counter(outcome.predicted for outcome in self.outcomes)
        confusion = self.confusion
        scores = {}
        for name in self.class_names:
            right, actual, claimed = confusion[name, name], photos[name], predicted[name]
            if actual or claimed:
                precision, recall = (right / n if n else None for n in (claimed, actual))
                scores[name] = ClassScore(actual, precision, recall, 2 * right / (actual + claimed))
        return scores

    @property
    def accuracy(self) -> float:
        """The share of the photos whose likeliest class is their label."""
        return statistics.fmean(outcome.label == outcome.predicted for outcome in self.outcomes)

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have photos."""
        return statistics.fmean(s.recall for s in self.per_class.values() if s.recall is not None)

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes in `per_class`."""
        return statistics.fmean(score.f1 for score in self.per_class.values())

    @property
    def top5_accuracy(self) -> float | None:
        """None for a model of five classes or fewer."""
        hits = (outcome.in_top5 for outcome in self.outcomes)
        return statistics.fmean(hits) if len(self.class_names) > 5 else None

    @property
    def calibration_error(self) -> float:
        """How far confidence is from accuracy: the mean over photos, in 15 bins of equal width."""
        gaps = [0.0] * _BINS
        for outcome in self.outcomes:
            place = max(math.ceil(outcome.probability * _BINS) - 1, 0)
            gaps[place] += outcome.probability - (outcome.label == outcome.predicted)
        return sum(map(abs, gaps)) / len(self.outcomes)

    def answered(self, min_confidence: float) -> tuple[float, float | None]:
        """The share of the photos that reach this confidence, and the accuracy on those."""
        hits = [o.label == o.predicted for o in self.outcomes if o.probability >= min_confidence]
        return len(hits) / len(self.outcomes), statistics.fmean(hits) if hits else None

    def headline(self) -> dict[str, float]:
        """The main scores, by their names in the summary."""
        scores = {
            "accuracy": self.accuracy,
            "balanced accuracy": self.balanced_accuracy,
            "macro-F1": self.macro_f1,
            "top-5 accuracy": self.top5_accuracy,
            "calibration error": self.calibration_error,
        }
        return {name: score for name, score in scores.items() if score is not None}

    def notes(self) -> list[str]:
        """Sentences about photos that are in no score, or count in a special way."""
        notes = []
        if self.unknown:
            counts = first_few((f"{name} ({n:,})" for name, n in self.unknown.items()), 10)
            total = sum(self.unknown.values())
            notes.append(f"Photos of unknown classes, in no score: {total:,}. They are: {counts}.")
        if self.unreadable:
            count, paths = len(self.unreadable), first_few(self.unreadable)
            notes.append(f"Unreadable photos, in no score: {count:,}. They are: {paths}.")
        if count := sum(outcome.predicted is None for outcome in self.outcomes):
            notes.append(
                f"Photos on which an unused row of the head won: {count:,}. They count as wrong, "
                "as in training. predict names the likeliest class for them."
            )
        return notes

    def __repr__(self) -> str:
        per_class = self.per_class
        width = max(map(len, ["class", *per_class]))
        lines = [f"{'class':{width}}  photos  precision   recall"]
        lines += [
            f"{name:{width}}  {s.photos:6}  {percent(s.precision):>9}  {percent(s.recall):>7}"
            for name, s in per_class.items()
        ]
        lines += ["", *self.notes(), f"{'photos scored':18} {len(self.outcomes):7}"]
        lines += [f"{name:18} {percent(score):>7}" for name, score in self.headline().items()]
        return "\n".join(lines)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits.astype(np.float64) - logits.max())
    return powers / powers.sum()


def judge(path: str, row: int, logits: np.ndarray, names: Mapping[int, str]) -> Outcome:
    """As validation does in training, where every row of the head competes."""
    shares, winner = softmax(logits), int(logits.argmax())
    if winner in names:  # then the probabilities are those of `predict`
        shares /= shares[list(names)].sum()
    in_top5 = row in (-logits).argsort()[:5]
    of_winner, of_label = shares[[winner, row]].tolist()
    return Outcome(path, names[row], names.get(winner), of_winner, of_label, in_top5)


def split_to_score(source: Source, **columns: str | None) -> tuple[str, list[Photo]]:
    """The name and the photos of the first split that does not train, or else of the only one."""
    annotations = read_photos(source, **columns)
    role = next((role for role in annotations.split_names if role != Role.TRAIN), Role.TRAIN)
    name = annotations.split_names[role]
    if role != Role.TRAIN:
        name = f"the {name} split of {annotations.entry.root}"
        _logger.info("Scoring %s.", name)
    if not (photos := annotations.photos(role)):
        raise UserError(f"There are no photos in {name}.")
    return name, photos


def by_acquaintance(
    split: str, photos: list[Photo], rows: Mapping[str, int]
) -> tuple[list[Photo], dict[str, int]]:
    """The photos of the model's classes, and the count of each other class."""
    # A spreadsheet turns the class 007 into 7, and pandas 7 into 7.0.
    numbered = {number: name for name in rows if (number := _whole_number(name)) is not None}
    if len(numbered) < len(rows):
        numbered = {}
    photos = [p._replace(label=numbered.get(_whole_number(p.label), p.label)) for p in photos]
    known = [photo for photo in photos if photo.label in rows]
    unknown = Counter(photo.label for photo in photos if photo.label not in rows)
    if not known:
        raise UserError(
            f"The model knows none of the classes in {split}: {first_few(map(repr, unknown))}."
            f" {nearest(next(iter(unknown)), rows)}"
        )
    return known, dict(unknown)


def _whole_number(text: str) -> Any:
    match = re.fullmatch(r"(\d{1,18})([.,]0)?", text)
    return match and int(match[1])


def data_of(run: Run | None) -> tuple[Source, bool]:
    """The photos that a run was validated on, and whether it skipped bad images."""
    options = run.options if run else {}
    if options.get("dataset"):
        entry = DataConfig.read(options["data"]).dataset(options["dataset"], options["parts"])
        if not entry.root.is_file():  # one table has no validation photos of its own
            return entry, options["skip_bad_images"]
    if run and (listed := RunFolder(run.path).validation).is_file():
        return listed, False
    raise UserError("These weights record no data set. Name class folders or a CSV to score.")
