"""From --minutes to a plan, by timing a few photos and updates on this machine."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple

import chainer
import numpy as np

from cvfinetune import kernels
from cvfinetune._seeding import globals_restored
from cvfinetune.auto._collection import Collection
from cvfinetune.auto._plan import Plan, Trial, ladder
from cvfinetune.errors import UserError
from cvfinetune.features import Features, View
from cvfinetune.features._dataset import thinned
from cvfinetune.kernels._precision import arithmetic
from cvfinetune.models import CrossEntropy, Model
from cvfinetune.models._vit import VisionTransformer

_SCALES = (1.5, 1.25, 1.0, 0.75, 0.5625, 0.4375)  # of the weights' own input size
_MORE_EPOCHS = 4  # the most by which spare time multiplies them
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


class Budget:
    """Spends the time first on a trial, then on pixels, then on epochs and deeper trials."""

    def __init__(self, model: Model, photos: Collection, n_train: float, only_head: bool) -> None:
        self._model, self._photos = model, photos
        self._n_train, self._only_head = n_train, only_head
        self._ladders: dict[int, list[Trial]] = {}
        self._unit = _seconds(self._features, repeats=2)

    def plan(self, minutes: float, started: float, keep_size: bool) -> tuple[Plan, float]:
        """The plan, and the seconds from `started` to its end if it is carried out in full."""
        own = self._model.preprocessing.size
        sizes = [own] if keep_size else self._sizes(own)
        # Few pixels cost more accuracy than a trial gains, so the smallest size has none.
        choices = [(size, True) for size in sizes[:-1] or sizes if not self._only_head]
        choices += [(size, False) for size in (sizes if self._only_head else sizes[-2:])]
        deadline, pace = started + 60 * minutes * 0.97, self._measure(own)
        for size, with_trial in choices:
            is_last = (size, with_trial) == choices[-1]
            self._resize(size)
            trials = self._ladder() if with_trial else []
            photos = self._photos_to_compute(with_trial)
            if size != pace.size:
                guess = self._needed(pace.at(size), photos, trials[:1])
                if time.monotonic() + 0.85 * guess > deadline and not is_last:
                    continue
                pace = self._measure(size)
            if (spare := deadline - time.monotonic() - self._needed(pace, photos, trials[:1])) >= 0:
                break
        needed = time.monotonic() - started + self._needed(pace, photos, trials[:1])
        if needed > 60 * minutes * 1.1:
            raise UserError(
                f"The budget is too small: --minutes is {minutes:g}, and these photos need about "
                f"{needed / 60 * 1.1:.2g} on this machine, even for a head alone at {size} px."
            )
        trials = self._filling(pace, trials, max(spare, 0))
        plan = Plan(size, arithmetic().precision, trials)
        return plan, time.monotonic() - started + self._needed(pace, photos, trials)

    def _filling(self, pace: _Pace, trials: list[Trial], spare: float) -> list[Trial]:
        if not trials:
            return []
        first = trials[0]
        epoch = self._epoch_seconds(pace, first, first)
        more = min(int(spare / epoch), (_MORE_EPOCHS - 1) * first.epochs)
        kept, spare = [dataclasses.replace(first, epochs=first.epochs + more)], spare - more * epoch
        for trial in trials[1:]:
            if (spare := spare - self._trial_seconds(pace, trial, first)) >= 0:
                kept.append(trial)
        return kept

    def _needed(self, pace: _Pace, photos: tuple[float, float], trials: list[Trial]) -> float:
        training = sum(self._trial_seconds(pace, trial, trials[0]) for trial in trials)
        heads = _FINISH_UNITS * self._unit * (1 + len(self._photos.photos) / 4000)
        return photos[0] * pace.photo + photos[1] * pace.scored + training + heads

    def _trial_seconds(self, pace: _Pace, trial: Trial, first: Trial) -> float:
        has_lower = trial.cached and trial.frozen == first.frozen
        features = len(self._photos.photos) * pace.photo * (self._share(trial) if has_lower else 1)
        epochs = trial.epochs * self._epoch_seconds(pace, trial, first)
        return _TRIAL_UNITS * self._unit + features + epochs

    def _epoch_seconds(self, pace: _Pace, trial: Trial, first: Trial) -> float:
        share, n_photos = self._share(trial), len(self._photos.photos)
        updates = trial.updates(self._n_train) / trial.epochs * share / self._share(first)
        passes = (n_photos - self._n_train) * share + (not trial.cached) * n_photos * (1 - share)
        return updates * pace.update + passes * pace.photo + _EPOCH_UNITS * self._unit

    def _share(self, trial: Trial) -> float:
        """Of a forward pass, roughly: stages are built to cost about the same."""
        names = [stage.name for stage in self._model.stages()[:-1] if stage.links]
        return 1 - names.index(trial.first_trained) / len(names)

    def _photos_to_compute(self, with_trial: bool) -> tuple[float, float]:
        """For the search, and for the final scores."""
        photos, test = self._photos, [View(photo.path) for photo in self._photos.test]
        also = [trial.frozen for trial in self._ladder()[:1] if trial.cached and with_trial]
        searched = self._features(also).missing(map(View, photos.paths))
        rescored = (len(photos.photos) - self._n_train) * (arithmetic().precision != "fp32")
        with self._scoring():  # what a trial has trained has no features in the cache
            tested = test if with_trial else self._features().missing(test)
        return len(searched), rescored + len(tested)

    def _scoring(self) -> contextlib.AbstractContextManager[None]:
        return kernels.using_precision("fp32", self._model.xp)

    def _measure(self, size: int) -> _Pace:
        self._resize(size)
        first = self._ladder()[:1]
        features, paths = self._features([trial.frozen for trial in first]), self._photos.paths
        spread = np.linspace(0, len(paths) - 1, features.batch_size).astype(int)
        views, outputs = [View(paths[n]) for n in spread], dict[str, np.ndarray]()
        with kernels.fixed_weights():
            scored = batch = _seconds(lambda: outputs.update(features.compute(views)))
            if arithmetic().precision != "fp32":
                with self._scoring():
                    scored = _seconds(lambda: features.compute(views))
        update = sum(self._update_seconds(trial, outputs[trial.frozen][0]) for trial in first)
        return _Pace(size, batch / len(views), scored / len(views), update)

    def _update_seconds(self, trial: Trial, example: np.ndarray) -> float:
        model = copy.deepcopy(self._model)
        above = model.stages()[model.stage_index(trial.first_trained) :]
        trained = tuple(f"/{link}/" for stage in above for link in stage.links)
        optimizer = chainer.optimizers.AdamW(alpha=0).setup(model)
        for path, param in model.namedparams():
            param.update_rule.enabled = path.startswith(trained)
        labels = model.xp.zeros(trial.batch_size, np.int32)

        def update() -> None:
            x = np.stack([thinned(example, trial.token_share)] * trial.batch_size)
            logits = model(model.device.send(x), start=trial.first_trained)
            optimizer.update(lambda: CrossEntropy()(logits, labels))
            float(model.clf_layer.b.array[0])  # waits for a GPU

        with globals_restored():
            return _seconds(update)

    def _features(self, also: list[str] | None = None) -> Features:
        return Features(self._model, self._model.stages()[-2].name, also=also or ())

    def _ladder(self) -> list[Trial]:
        size, n_photos = self._model.preprocessing.size, len(self._photos.photos)
        if not self._only_head and size not in self._ladders:
            self._ladders[size] = ladder(self._model, self._n_train, n_photos)
        return self._ladders.get(size, [])

    def _sizes(self, own: int) -> list[int]:
        model = self._model
        step = model.shape["patch"] if isinstance(model, VisionTransformer) else 16
        sizes = {own if scale == 1 else round(own * scale / step) * step for scale in _SCALES}
        return sorted((size for size in sizes if size >= max(model.min_size, 8)), reverse=True)

    def _resize(self, size: int) -> None:
        self._model.preprocessing = dataclasses.replace(self._model.preprocessing, size=size)


def _seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The mean, without a first call that compiles kernels and touches memory."""
    work()
    start = time.perf_counter()
    for _ in range(repeats - 1):
        work()
    return (time.perf_counter() - start) / (repeats - 1)
