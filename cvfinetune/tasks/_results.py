"""Scores on labelled photos, as plain data that a console, a table and a page can show."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from cvfinetune.errors import counted, first_few
from cvfinetune.tasks._predictions import Displayed


class Answer(NamedTuple):
    """One photo, with a true and a predicted number for each row of the head."""

    path: str
    truth: np.ndarray
    output: np.ndarray


class Plot(NamedTuple):
    """`lines` are joined and `dots` are not. Both are points by name."""

    title: str
    x_name: str
    y_name: str
    lines: Mapping[str, Sequence[tuple[float, float]]]
    dots: Mapping[str, Sequence[tuple[float, float]]]


class Table(NamedTuple):
    """The first cell of a row is a name, and the others are numbers as text."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in (self.header, *self.rows)
        )


class Case(NamedTuple):
    """A photo, what is true of it, what the model said, and the name that its heatmap is for."""

    path: str
    truth: str
    said: str
    about: str | None = None


class Gallery(NamedTuple):
    """Photos under a heading. `heat` says what their heatmaps show."""

    title: str
    text: str
    photos: Sequence[Case]
    heat: str = "the model sees what is named in red"


class Doubt(NamedTuple):
    """A photo's label, and what models that never saw it say.

    Attributes:
        suggested: None for a photo that cannot be judged, since its class has no other.
        score: How doubtful the label is, from 0 to 1. A suspect has more than 0.5.
    """

    path: str
    label: Any
    suggested: Any
    score: float
    suspect: bool


class LabelReview(NamedTuple):
    """Which labels may be wrong.

    Attributes:
        doubts: One for each photo, the most doubtful first.
        typical: For each class, the paths of a few photos that are.
        conflicts: For each photo that is there under several labels, each copy's path and label.
    """

    doubts: list[Doubt]
    typical: dict[str, list[str]]
    conflicts: list[list[tuple[str, str]]]

    @property
    def suspects(self) -> list[Doubt]:
        return [doubt for doubt in self.doubts if doubt.suspect]


@dataclass(frozen=True, repr=False)
class Results(Displayed):
    """Print it for a summary; `cvfinetune.report.write_report` makes a page of it.

    Each of the task's metrics is an attribute too, such as `r2`.

    Attributes:
        model: The architecture and input size, in words.
        weights: Where the weights came from.
        photos: What was scored, in words.
        class_names: The model's classes, labels or targets.
        outcomes: One for each photo, with its `path`.
        unknown: The number of photos with each name that the model lacks. It is in no score.
        unreadable: The files that were skipped.
        log: The rows of the run's log, if the weights came from a run.
        trials: What `fit` tried, if the run is one of its.
        trained_on: The paths among the outcomes that the model has learnt from.
        task: The model's.
        review: Under `fit`, which of the labels that it was given may be wrong.
        learnt: The number of photos that the model learnt each class from, where that is known.
        explain: A function from a path and a class to its heatmap, while the model is at hand.
    """

    model: str
    weights: str
    photos: str
    class_names: list[str]
    outcomes: list[Any]
    unknown: dict[str, int] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    log: list[dict[str, Any]] = field(default_factory=list)
    trials: list[dict[str, Any]] = field(default_factory=list)
    trained_on: list[str] = field(default_factory=list)
    task: Any = None
    review: LabelReview | None = None
    learnt: dict[str, int] = field(default_factory=dict)
    explain: Callable[[str, str | None], Any] | None = field(default=None, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"explain": None}  # which holds a whole model

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in (metrics := self.metrics()):
            return metrics[name]
        raise AttributeError(f"{type(self).__name__} has no {name!r}.")

    def metrics(self) -> dict[str, Any]:
        """The main scores, by their names in scores.json. None where one does not apply."""
        return self.task.metrics(*self._arrays())

    def details(self) -> dict[str, Any]:
        """What scores.json holds of each class, label or target."""
        return {}

    def shown(self, metric: str, value: float) -> tuple[str, str]:
        """A metric's name and value, as people read them."""
        return metric.replace("_", " "), f"{value:.4g}"

    def summary(self) -> dict[str, str]:
        """The main scores, as people read them."""
        return dict(self.shown(*pair) for pair in self.metrics().items() if pair[1] is not None)

    def table(self) -> Table | None:
        """The figures of each class, label or target."""
        return None

    def plots(self) -> list[Plot]:
        """For the report."""
        return []

    def galleries(self) -> list[Gallery]:
        """For the report."""
        return []

    def rows(self) -> Iterator[Sequence[Any]]:
        """predictions.csv, the header first."""
        yield "path", "target", "truth", "value"
        for path, truths, outputs in self.outcomes:
            for cells in zip(self.class_names, truths.tolist(), outputs.tolist(), strict=True):
                yield path, *cells

    def unseen(self) -> Self | None:
        """The results without the photos that were trained on, if there are such and others."""
        trained = set(self.trained_on)
        others = [outcome for outcome in self.outcomes if outcome.path not in trained]
        if not (trained and others):
            return None
        return dataclasses.replace(self, outcomes=others, trained_on=[])

    def verdict(self) -> list[str]:
        """How good the model is, and what would improve it, in sentences that need no training."""
        if not self.outcomes:
            return []
        judged = self.unseen() or self
        photos = counted(len(judged.outcomes), "photos")
        if judged.trained_on:
            return [f"It has learnt from all {photos}, so they cannot tell how good it is."]
        return judged._verdict(photos + " that it had not seen" * bool(self.log))

    def _verdict(self, photos: str) -> list[str]:
        return [f"On {photos}: {', '.join(map(' '.join, self.summary().items()))}."]

    def notes(self) -> list[str]:
        """Sentences about photos that are in no score, or count in a special way."""
        notes = []
        if self.trained_on:
            count = f"{len(self.trained_on):,} of these {len(self.outcomes):,} photos"
            notes.append(f"The model was trained on {count}, so the scores flatter it.")
            if unseen := self.unseen():
                scores = ", ".join(map(" ".join, unseen.summary().items()))
                notes[-1] += f" On the other {len(unseen.outcomes):,}: {scores}."
        if self.unknown:
            counts = first_few((f"{name} ({n:,})" for name, n in self.unknown.items()), 10)
            notes.append(self._unknown_note(counts))
        if self.unreadable:
            count, paths = f"{len(self.unreadable):,}", first_few(self.unreadable)
            notes.append(f"Unreadable photos, in no score: {count}. They are: {paths}.")
        return notes

    def _unknown_note(self, counts: str) -> str:
        return f"The model lacks these {self.task.noun}, which are in no score: {counts}."

    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        _, truths, outputs = zip(*self.outcomes, strict=True)
        return np.array(outputs), np.array(truths)

    def __repr__(self) -> str:
        lines = [*self.verdict(), "", *([str(table), ""] if (table := self.table()) else [])]
        scores = {"photos scored": str(len(self.outcomes))} | self.summary()
        width = max(18, *map(len, scores))
        return "\n".join(
            [*lines, *self.notes(), *(f"{k:{width}} {v:>7}" for k, v in scores.items())]
        )


def expected(right: int, total: int) -> str:
    """Wilson's 95% interval for a share, in words."""
    z2 = 1.96**2
    middle, half = right + z2 / 2, (z2 * (right * (total - right) / total + z2 / 4)) ** 0.5
    low, high = (max(middle + sign * half, 0) / (total + z2) for sign in (-1, 1))
    digits = 0 if high - low > 0.02 else 1
    return f"expect {low:.{digits}%} to {high:.{digits}%}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"
