"""The recipe: a head on frozen features, then ever more stages for as long as that pays."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from cvfinetune import kernels
from cvfinetune._console import show
from cvfinetune._storage import RunFolder
from cvfinetune.auto._collection import Collection
from cvfinetune.auto._plan import Trial
from cvfinetune.auto._trial import trial_options
from cvfinetune.features import Features, View
from cvfinetune.finetuner import Finetuner
from cvfinetune.models import Model, Weights, infer
from cvfinetune.optimizers import Diverged
from cvfinetune.options import FitOptions
from cvfinetune.tasks import Head, Heads, Score

_FEWEST_MISTAKES = 15  # with fewer left, validation could not show that a deeper trial pays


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
        return about | self.score.figures | {"temperature": self.score.temperature}


@dataclass
class Search:
    """Changes `model` as it goes. `best` is the candidate to keep, of those so far."""

    model: Model
    photos: Collection
    is_val: np.ndarray
    asked: FitOptions
    resume_command: str
    best: Candidate = dataclasses.field(init=False)

    def candidates(self, features: np.ndarray, trials: list[Trial]) -> Iterator[Candidate]:
        """`features` are what the head reads of each photo."""
        heads = self._heads(features)
        fitted = [(heads.solved(each), each._asdict()) for each in heads.regularisations]
        self.best = self._with_best_head("head", "the head", fitted, features)
        yield self.best
        if trials:
            heads.to_train(self.model.task.smoothing).put_into(self.model.clf_layer)
        del heads
        for trial in trials:
            mistakes = self.best.score.mistakes
            if trial is not trials[0] and mistakes is not None and sum(mistakes) < _FEWEST_MISTAKES:
                show("Too few mistakes are left to show whether a deeper trial would pay.")
                return
            try:
                before, candidate = self.best.score, self._trained(trial, features)
            except Diverged:
                show("That trial diverged, and is dropped.")
                return
            if candidate.score.beats(before):
                self.best = candidate
            yield candidate
            if self.best is not candidate or candidate.score.clear_gain(before) <= 0:
                return

    def _trained(self, trial: Trial, features: np.ndarray) -> Candidate:
        """Also brings `features` up to date."""
        trained, updates = f"{trial.first_trained} and above", trial.updates(sum(~self.is_val))
        show(f"Training {trained} for {updates:,} steps.")
        folder = RunFolder(RunFolder(self.asked.output).trials / trial.name)
        if not folder.final.exists():
            photos, model = self.photos, self.model
            options = trial_options(self.asked, trial, model, folder.path, photos.is_unequal)
            tuner = Finetuner(options, photos=photos.annotations(self.is_val), weights=model)
            tuner.run(resume_command=self.resume_command)
        Weights.read(folder.final).load_into(self.model, keep_head=True)

        # The trained head has seen only thinned tokens, and features that kept changing.
        self._recompute(features, trial)
        own, settings = (
            Head.of(self.model.clf_layer),
            dataclasses.asdict(trial) | {"steps": updates},
        )
        refitted = self._heads(features).to_train(self.model.task.smoothing)
        fitted = [
            (refitted, settings | {"head": "refitted"}),
            (own, settings | {"head": "trained"}),
        ]
        candidate = self._with_best_head(trial.name, trained, fitted, features)
        own.put_into(self.model.clf_layer)  # a deeper trial goes on from here
        return dataclasses.replace(candidate, folder=folder)

    def _recompute(self, features: np.ndarray, trial: Trial) -> None:
        model, paths, progress = self.model, self.photos.paths, not self.asked.no_progress
        below_head = model.feature_stage
        if not trial.cached:
            features[...] = Features(model, below_head, progress=progress).stack(paths)
            return
        lower, starts = Features(model, trial.frozen), range(0, len(paths), trial.batch_size)
        lower.fill(map(View, paths))
        with kernels.fixed_weights():
            for start in tqdm(starts, "features", leave=False, disable=None if progress else True):
                rows = slice(start, start + trial.batch_size)
                x = np.stack([lower[View(path)] for path in paths[rows]], dtype=np.float32)
                features[rows] = infer(model, x, below_head, trial.first_trained)

    def _heads(self, features: np.ndarray) -> Heads:
        train, photos = ~self.is_val, self.photos
        return photos.task.heads(
            self.model, features[train], photos.targets[train], photos.is_unequal
        )

    def _with_best_head(
        self,
        name: str,
        trained: str,
        fitted: list[tuple[Head, dict[str, Any]]],
        features: np.ndarray,
    ) -> Candidate:
        """The first head, unless validation clearly prefers another."""
        x, targets = features[self.is_val], self.photos.targets[self.is_val]
        scores = [
            self.photos.task.score(head(x), targets, self.photos.is_unequal) for head, _ in fitted
        ]
        n = int(np.argmax([score.clear_gain(scores[0]) for score in scores]))
        head, settings = fitted[n]
        head.put_into(self.model.clf_layer)
        return Candidate(name, trained, settings, scores[n], Weights.of_model(self.model))
