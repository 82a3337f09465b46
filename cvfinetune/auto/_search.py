"""The recipe: a head on frozen features, then ever more stages for as long as that pays."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cvfinetune import kernels
from cvfinetune._storage import RunFolder
from cvfinetune.auto._collection import Collection
from cvfinetune.auto._head import REGULARISATIONS, Head, Heads
from cvfinetune.auto._plan import Trial
from cvfinetune.auto._scores import Score
from cvfinetune.auto._trial import LABEL_SMOOTHING, TrialRun, weights_of
from cvfinetune.features import Features
from cvfinetune.features._features import View
from cvfinetune.models import Model
from cvfinetune.models._base import infer
from cvfinetune.models._weights import Weights
from cvfinetune.options import Options
from cvfinetune.training.extensions._console import show

_FEWEST_MISTAKES = 15  # with fewer left, validation could not show that a deeper trial pays
_START_SHRINKAGE = 0.3


@dataclass
class Candidate:
    """A model that was tried. `folder` is its run, if it had one."""

    name: str
    trained: str
    settings: dict[str, Any]
    score: Score
    weights: Weights
    folder: RunFolder | None = None

    def summary(self) -> dict[str, Any]:
        about = {"name": self.name, "trained": self.trained, "settings": self.settings}
        return about | self.score.summary() | {"temperature": self.score.temperature}


@dataclass
class Search:
    """Changes `model` as it goes. `best` is the candidate to keep, of those so far."""

    model: Model
    photos: Collection
    is_val: np.ndarray
    options: Options
    resume_command: str
    best: Candidate = dataclasses.field(init=False)

    def candidates(self, features: np.ndarray, trials: list[Trial]) -> Iterator[Candidate]:
        train, labels = ~self.is_val, self.photos.labels
        heads = Heads(self.model, features[train], labels[train], self.photos.is_unequal)
        self.best = self._head(heads, features[self.is_val])
        yield self.best
        if trials:
            # Training from this head ends better than from the logistic one.
            heads.discriminant(_START_SHRINKAGE, LABEL_SMOOTHING).put_into(self.model)
        for trial in trials:
            if trial is not trials[0] and self.best.score.mistakes.sum() < _FEWEST_MISTAKES:
                show("Too few mistakes are left to show whether a deeper trial would pay.")
                return
            before, candidate = self.best.score, self._trained(trial)
            if candidate.score.beats(before):
                self.best = candidate
            yield candidate
            if self.best is not candidate or candidate.score.clear_gain(before) <= 0:
                return

    def _head(self, heads: Heads, val_features: np.ndarray) -> Candidate:
        fitted: list[Head] = [heads.logistic(each) for each in REGULARISATIONS]
        scores = [self._score(head(val_features)) for head in fitted]
        n = int(np.argmax([score.clear_gain(scores[0]) for score in scores]))
        fitted[n].put_into(self.model)
        settings = REGULARISATIONS[n]._asdict()
        return Candidate("head", "the head", settings, scores[n], weights_of(self.model))

    def _trained(self, trial: Trial) -> Candidate:
        model, photos = self.model, self.photos
        trained, updates = f"{trial.first_trained} and above", trial.updates(sum(~self.is_val))
        show(f"Training {trained} for {updates:,} steps.")
        folder = RunFolder(RunFolder(self.options.output).trials / trial.name)
        if not folder.final.exists():
            annotations = photos.annotations(self.is_val.tolist())
            more: dict[str, Any] = {"balanced": photos.is_unequal}
            more["resume_command"] = self.resume_command
            TrialRun(self.options, trial, model, annotations, folder, **more).run()
        weights = Weights.read(folder.final)
        weights.load_into(model, keep_head=True)
        settings = dataclasses.asdict(trial) | {"steps": updates}
        score = self._score(self._validation_logits(trial))
        return Candidate(trial.name, trained, settings, score, weights, folder)

    def _validation_logits(self, trial: Trial) -> np.ndarray:
        paths = [path for path, val in zip(self.photos.paths, self.is_val, strict=True) if val]
        if not trial.cached:
            return logits_of(self.model, paths, progress=not self.options.no_progress)
        features, logits = Features(self.model, trial.frozen), []
        with kernels.fixed_weights():
            for start in range(0, len(paths), trial.batch_size):
                x = np.stack([features[View(p)] for p in paths[start : start + trial.batch_size]])
                logits.append(infer(self.model, x.astype(np.float32), start=trial.first_trained))
        return np.concatenate(logits)

    def _score(self, logits: np.ndarray) -> Score:
        return Score.of(logits, self.photos.labels[self.is_val], self.photos.is_unequal)


def logits_of(model: Model, paths: list[Any], progress: bool) -> np.ndarray:
    """Through the cache, which holds what the head reads."""
    *_, below, head = model.stages()
    return infer(
        model, Features(model, below.name, progress=progress).stack(paths), start=head.name
    )
