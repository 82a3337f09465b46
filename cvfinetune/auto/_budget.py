"""From --minutes to a plan, by timing a few photos and updates on this machine."""

import copy
import dataclasses
import statistics
import time
import timeit
from collections.abc import Callable
from typing import NamedTuple

import chainer
import numpy as np

from cvfinetune import kernels
from cvfinetune._seeding import globals_restored
from cvfinetune.auto._collection import Collection
from cvfinetune.auto._plan import Plan, Trial, ladder
from cvfinetune.errors import UserError
from cvfinetune.features import Features, View, thinned, tiny_copies
from cvfinetune.kernels import arithmetic
from cvfinetune.models import Model

_MOST, _LEAST = 1.5, 0.375  # input sizes, over the weights' own
_STEPS_DOWN = ((0.75, 1.0), (0.5, 0.4), (0.0, 0.0))  # down to this size, this share of the epochs
_MORE_EPOCHS = 4  # the most by which spare time multiplies them
# Shares of the budget. Without epochs to fill it, a plan moves in sizes that are about 30% apart.
_AIM, _AIM_WITHOUT_TRIALS, _REFUSED = 0.97, 1.05, 1.1
# Factors by which a moment of other work on the machine lengthens a timing.
_LEAST_STALL, _WORST_STALL = 1.5, 5
_MORE_TIMINGS = 3
_REACH = 1.3  # a timing is trusted for sizes up to this multiple of its own
# In units of the time to copy the model and hash it, which follows the machine and the model.
_TRIAL_UNITS, _EPOCH_UNITS, _FINISH_UNITS = 12, 2, 16


class _Pace(NamedTuple):
    """The seconds for a photo's features, for those in float32, and for an update."""

    size: int
    photo: float
    scored: float
    update: float

    def at(self, size: int) -> "_Pace":
        area = (size / self.size) ** 2
        return _Pace(size, self.photo * area, self.scored * area, self.update * area)

    def unless_stalled(self, expected: "_Pace") -> "_Pace":
        """Times that are far above what an earlier timing predicts give way to it."""
        pairs = zip(self[1:], expected[1:], strict=True)
        times = (now if now < _LEAST_STALL * then else then for now, then in pairs)
        return _Pace(self.size, *times)


class Budget:
    """Spends the time first on a trial, then on pixels, then on epochs and deeper trials."""

    def __init__(
        self,
        model: Model,
        photos: Collection,
        n_train: float,
        only_head: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._model, self._photos, self._clock = model, photos, clock
        self._n_train, self._only_head = n_train, only_head
        self._unit = self._seconds(self._features)
        sample = photos.paths[:: max(len(photos.photos) // 4, 1)]
        self._sketch = 0.0  # the seconds of the split's own look at a photo
        if not photos.given_val:
            self._sketch = self._seconds(lambda: list(tiny_copies(sample))) / len(sample)
        self._trials: list[Trial] = []
        self._uncached: dict[int, tuple[int, int]] = {}

    def plan(self, minutes: float, started: float, keep_size: bool) -> tuple[Plan, float]:
        """The plan, and the seconds from `started` to its end if it is carried out in full."""
        own = self._model.preprocessing.size
        sizes = [own] if keep_size else self._sizes(own)
        # A size, and the share of its epochs that the first trial gets.
        choices = [
            (size, share) for least, share in _STEPS_DOWN for size in sizes if size >= least * own
        ]

        def first(share: float) -> list[Trial]:
            trials = self._trials[: bool(share)]
            return [dataclasses.replace(t, epochs=round(share * t.epochs)) for t in trials]

        def spare(pace: _Pace, share: float) -> float:
            trials = first(share)
            end = started + 60 * minutes * (_AIM if trials else _AIM_WITHOUT_TRIALS)
            return end - self._clock() - self._needed(pace, trials)

        def best_choice(pace: _Pace) -> tuple[int, float]:
            return next((c for c in choices if spare(pace.at(c[0]), c[1]) >= 0), choices[-1])

        def least_share(pace: _Pace) -> float:
            seconds = self._clock() - started + self._needed(pace.at(sizes[-1]), [])
            return seconds / (60 * minutes)

        self._look_at(own)
        pace = self._measure(sizes[-1])  # the quickest to time, and the one that may refuse
        size, share = best_choice(pace)
        for _ in range(_MORE_TIMINGS if least_share(pace) < _WORST_STALL else 0):
            pace = self._measure(size).unless_stalled(pace.at(size))
            size, share = best_choice(pace)
            if size < _REACH * pace.size and least_share(pace) <= _REFUSED:
                break
        self._look_at(size)
        pace = pace.at(size)
        trials = self._filling(pace, first(share), max(spare(pace, share), 0))
        needed = self._clock() - started + self._needed(pace, trials)
        if needed > 60 * minutes * _REFUSED:
            raise UserError(
                f"The budget is too small: --minutes is {minutes:g}, and these photos need about "
                f"{needed / 60 * 1.1:.2g} on this machine, even for a head alone at {size} px."
            )
        return Plan(size, arithmetic().precision, trials), needed

    def _filling(self, pace: _Pace, first: list[Trial], spare: float) -> list[Trial]:
        if not first:
            return []
        epoch, epochs = self._epoch_seconds(pace, first[0]), first[0].epochs
        more = min(int(spare / epoch), _MORE_EPOCHS * self._trials[0].epochs - epochs)
        kept, spare = [dataclasses.replace(first[0], epochs=epochs + more)], spare - more * epoch
        for trial in self._trials[1:]:
            if (spare := spare - self._trial_seconds(pace, trial)) >= 0:
                kept.append(trial)
        return kept

    def _needed(self, pace: _Pace, trials: list[Trial]) -> float:
        n_photos, n_test = len(self._photos.photos), len(self._photos.test)
        searched, tested = self._uncached.get(pace.size, (n_photos, n_test))
        scored = n_test if trials else tested  # what a trial has trained has nothing in the cache
        scored += round(n_photos - self._n_train) * (arithmetic().precision != "fp32")
        training = sum(self._trial_seconds(pace, trial) for trial in trials)
        heads = _FINISH_UNITS * self._unit * (1 + n_photos / 4000)
        return searched * (pace.photo + self._sketch) + scored * pace.scored + training + heads

    def _trial_seconds(self, pace: _Pace, trial: Trial) -> float:
        has_lower = trial.cached and trial.frozen == self._trials[0].frozen
        features = len(self._photos.photos) * pace.photo * (self._share(trial) if has_lower else 1)
        epochs = trial.epochs * self._epoch_seconds(pace, trial)
        return _TRIAL_UNITS * self._unit + features + epochs

    def _epoch_seconds(self, pace: _Pace, trial: Trial) -> float:
        share, n_photos = self._share(trial), len(self._photos.photos)
        updates = trial.updates(self._n_train) / trial.epochs * share / self._share(self._trials[0])
        passes = (n_photos - self._n_train) * share + (not trial.cached) * n_photos * (1 - share)
        return updates * pace.update + passes * pace.photo + _EPOCH_UNITS * self._unit

    def _share(self, trial: Trial) -> float:
        """Of a forward pass, roughly: stages are built to cost about the same."""
        names = [stage.name for stage in self._model.stages()[:-1] if stage.links]
        return 1 - names.index(trial.first_trained) / len(names)

    def _look_at(self, size: int) -> None:
        """Find the trials for this size, and how many of its photos the cache lacks."""
        model, photos = self._model, self._photos
        if size == model.preprocessing.size and size in self._uncached:
            return
        model.preprocessing = dataclasses.replace(model.preprocessing, size=size)
        self._trials = [] if self._only_head else ladder(model, self._n_train, len(photos.photos))
        also = [trial.frozen for trial in self._trials[:1] if trial.cached]
        searched = self._features(also).missing(map(View, photos.paths))
        with kernels.using_precision("fp32", model.xp):
            tested = photos.test and self._features().missing(View(p.path) for p in photos.test)
        self._uncached[size] = len(searched), len(tested)

    def _measure(self, size: int) -> _Pace:
        self._look_at(size)
        first = self._trials[:1]
        features, paths = self._features([trial.frozen for trial in first]), self._photos.paths
        spread = np.linspace(0, len(paths) - 1, features.batch_size).astype(int)
        views, outputs = [View(paths[n]) for n in spread], dict[str, np.ndarray]()
        with kernels.fixed_weights():
            scored = batch = self._seconds(lambda: outputs.update(features.compute(views)))
            if arithmetic().precision != "fp32":
                with kernels.using_precision("fp32", self._model.xp):
                    scored = self._seconds(lambda: features.compute(views))
        update = sum(self._update_seconds(trial, outputs[trial.frozen][0]) for trial in first)
        return _Pace(size, batch / len(views), scored / len(views), update)

    def _update_seconds(self, trial: Trial, example: np.ndarray) -> float:
        model = copy.deepcopy(self._model)
        above = model.stages()[model.stage_index(trial.first_trained) :]
        trained = tuple(f"/{link}/" for stage in above for link in stage.links)
        optimizer = chainer.optimizers.AdamW(alpha=0).setup(model)
        for path, param in model.namedparams():
            param.update_rule.enabled = path.startswith(trained)
        labels = model.device.send(self._photos.targets[[0] * trial.batch_size])

        def update() -> None:
            kept = thinned(example, trial.token_share, model.num_prefix_tokens)
            x = np.stack([kept] * trial.batch_size)
            logits = model(model.device.send(x), start=trial.first_trained)
            optimizer.update(lambda: model.task.loss()(logits, labels))
            float(model.clf_layer.b.array[0])  # waits for a GPU

        with globals_restored():
            return self._seconds(update)

    def _features(self, also: list[str] | None = None) -> Features:
        return Features(self._model, self._model.feature_stage, also=also or ())

    def _sizes(self, own: int) -> list[int]:
        """Largest first."""
        step, least = self._model.size_multiple, max(_LEAST * own, self._model.min_size, 8)
        sizes = {own, *range(step, int(_MOST * own) + 1, step)}
        return sorted((size for size in sizes if size >= min(least, own)), reverse=True)

    def _seconds(self, work: Callable[[], object]) -> float:
        """The median of three to seven calls, so that one hiccup does not decide the plan."""
        work()  # compiles kernels and touches memory
        times = timeit.repeat(work, timer=self._clock, number=1, repeat=3)
        while len(times) < 7 and sum(times) < 0.75:
            times.append(timeit.timeit(work, timer=self._clock, number=1))
        return statistics.median(times)
