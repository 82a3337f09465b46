"""Predictions and scores, where a photo has one label."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cvfinetune.errors import first_few
from cvfinetune.tasks._predictions import Answered
from cvfinetune.tasks._results import Case, Gallery, Results, Table, expected, percent

NO_CLASS = "(no class)"
_BINS, _MOST_PHOTOS = 15, 48
_FEW_PHOTOS = 10  # to learn a class from
_SHOWN = {"macro_f1": "macro-F1", "top5_accuracy": "top-5 accuracy"}


@dataclass(frozen=True)
class Prediction(Answered):
    """The likeliest classes of one image, best first. An image in memory has no `path`.

    It is `unsure` if the best class's probability is below the `min_confidence` asked for.
    """

    path: str | None
    labels: list[str]
    probabilities: list[float]
    unsure: bool = False

    @property
    def label(self) -> str:
        """The likeliest class."""
        return self.labels[0]

    @property
    def probability(self) -> float:
        """That of the likeliest class."""
        return self.probabilities[0]

    @property
    def sureness(self) -> float:
        return self.probability

    def folders(self) -> list[str]:
        return [self.label]

    def words(self) -> list[str]:
        return [f"{label} {probability:.0%}" for _, label, probability in self.rows()]

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """Its rows in `predict --csv`, without the path."""
        for rank, pair in enumerate(zip(self.labels, self.probabilities, strict=True), 1):
            yield rank, *pair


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
class Evaluation(Results):
    """The `Results` of a classifier.

    Attributes:
        outcomes: For each photo its `path`, `label`, `predicted` class and `probability`.
    """

    outcomes: list[Outcome]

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

    def metrics(self) -> dict[str, Any]:
        names = "accuracy", "balanced_accuracy", "macro_f1", "top5_accuracy", "calibration_error"
        return {name: getattr(self, name) for name in names}

    def headline(self) -> dict[str, float]:
        """The main scores, by their names in the summary."""
        return {self.shown(k, v)[0]: v for k, v in self.metrics().items() if v is not None}

    def shown(self, metric: str, value: float) -> tuple[str, str]:
        if metric == "loss":
            return metric, f"{value:.3f}"
        return _SHOWN.get(metric, metric.replace("_", " ")), percent(value)

    def details(self) -> dict[str, Any]:
        return {"per_class": {name: score._asdict() for name, score in self.per_class.items()}}

    def table(self) -> Table:
        rows = [
            (name, str(score.photos), percent(score.precision), percent(score.recall))
            for name, score in self.per_class.items()
        ]
        return Table(("class", "photos", "precision", " recall"), rows)

    def galleries(self) -> list[Gallery]:
        mistakes = [outcome for outcome in self.outcomes if outcome.label != outcome.predicted]
        photos = [
            Case(
                o.path,
                o.label,
                f"taken for {o.predicted or NO_CLASS} ({o.probability:.0%})",
                o.predicted,
            )
            for o in sorted(mistakes, key=lambda o: o.label_probability)[:_MOST_PHOTOS]
        ]
        text = "First come those in which the true class got the lowest probability."
        if len(photos) < len(mistakes):
            text = f"These are {len(photos)} of {len(mistakes):,}. {text}"
        return [Gallery("Worst mistakes", text, photos)]

    def rows(self) -> Iterator[Sequence[Any]]:
        yield "path", "label", "predicted", "probability"
        yield from (outcome[:4] for outcome in self.outcomes)

    def notes(self) -> list[str]:
        notes = super().notes()
        if count := sum(outcome.predicted is None for outcome in self.outcomes):
            notes.append(
                f"Photos on which an unused row of the head won: {count:,}. They count as wrong, "
                "as in training. predict names the likeliest class for them."
            )
        return notes

    def _verdict(self, photos: str) -> list[str]:
        right = sum(outcome.label == outcome.predicted for outcome in self.outcomes)
        lines = [f"Right on {right:,} of {photos}; {expected(right, len(self.outcomes))}."]
        if needy := self._needy():
            lines.append(f"These classes need more photos: {first_few(needy)}.")
        return lines

    def _needy(self) -> list[str]:
        """The classes that it gets wrong half as often again as others, then those with few."""
        least, confusion, weak = min(1 - 1.5 * (1 - self.accuracy), 0.9), self.confusion, {}
        for name, score in self.per_class.items():
            if score.recall is not None and score.recall < max(least, 0.6):
                right = confusion[name, name]
                words = f"{name} (right on {right:,} of {score.photos:,})"
                weak[name] = (right + 1) / (score.photos + 2), words
        few = [(n, name) for name, n in self.learnt.items() if n < _FEW_PHOTOS and name not in weak]
        scarce = [f"{name} (learnt from only {n})" for n, name in sorted(few)]
        return [words for _, words in sorted(weak.values())] + scarce

    def _unknown_note(self, counts: str) -> str:
        total = sum(self.unknown.values())
        return f"Photos of unknown classes, in no score: {total:,}. They are: {counts}."
