"""The steps of one `fit`, in their order."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import chainer
import numpy as np

from cvfinetune._console import show
from cvfinetune._seeding import Stream, seed_globals
from cvfinetune._storage import Kind, RunFolder, write_text, write_yaml
from cvfinetune._text import read_text
from cvfinetune.auto._budget import Budget
from cvfinetune.auto._collection import Collection
from cvfinetune.auto._insight import Insight
from cvfinetune.auto._plan import Plan, ladder
from cvfinetune.auto._record import Record, backbone_digest
from cvfinetune.auto._results import remove_trial_weights, write_results
from cvfinetune.auto._search import Search
from cvfinetune.data import find_value_range, point_out_blank
from cvfinetune.features import Features, check_divisible, hold_out, usual_fraction
from cvfinetune.finetuner import find_weights, gains_from_bfloat16, set_up, versions
from cvfinetune.kernels import gains_from_mixed
from cvfinetune.models import Model, ModelFactory
from cvfinetune.options import FitOptions
from cvfinetune.preprocessing import ValueRange

_TRIALS_UNASKED = 2  # a third would take as long as all before it, so it needs a budget


class Job:
    """Reads the photos and the backbone. Nothing is written before `carry_out`."""

    def __init__(self, asked: FitOptions, device: Any, record: Record | None) -> None:
        self._asked, as_released = asked, bool(record and record.reading == 1)
        self._photos = photos = Collection(asked, as_released)
        show(photos.summary)
        found = (
            None if asked.value_range or as_released else find_value_range(photos.training_paths)
        )
        self._model = _backbone(asked, photos, found).to_device(device)
        if value_range := self._model.preprocessing.value_range:
            show("Pixels from {:g} to {:g} are black to white.".format(*value_range))
        point_out_blank(photos.paths, value_range)
        self._fraction = asked.val_fraction or usual_fraction(len(photos.photos))
        if device.xp is np:
            fastest = "bf16" if gains_from_bfloat16(self._model, np) else "fp32"
            self.precision = _precision(asked, record, fastest, foreign="mixed")
        else:
            self.precision = gpu_precision(asked, record, device.device.id)

    def written(self, folder: RunFolder) -> dict[Path, Kind]:
        """For the guard."""
        kinds = folder.kinds_of_training(plots=()) | folder.kinds_of_scores()
        keeps_split = self._asked.resume is not None and folder.held_out.exists()
        return kinds if self._photos.given_val or keeps_split else kinds | folder.kind_of_split()

    def inputs(self) -> list[Any]:
        return [self._asked.weights, *self._photos.inputs()]

    def new_record(self, started: float) -> Record:
        asked, photos = self._asked, self._photos
        if not photos.given_val:
            check_divisible(photos.photos, photos.task)
        selected_by = photos.task.metric
        if photos.is_unequal and selected_by == "accuracy":
            selected_by = "balanced_accuracy"
        plan = dataclasses.asdict(self._new_plan(started))
        digests = photos.fingerprint(), backbone_digest(self._model)
        return Record(
            asked.request(), *digests, self._model.model_type, plan, selected_by, reading=2
        )

    def checked(self, record: Record) -> Record:
        record.check("photos", self._photos.fingerprint())
        record.check("backbone", backbone_digest(self._model))
        return dataclasses.replace(record, request=self._asked.request())

    def carry_out(self, record: Record, folder: RunFolder, command: str) -> None:
        """A resumed run takes every step again, and finds done what takes long."""
        model, photos, plan = self._model, self._photos, Plan.of(record.plan)
        asked = dataclasses.replace(self._asked, output=str(folder.path), precision=self.precision)
        model.preprocessing = dataclasses.replace(model.preprocessing, size=plan.input_size)
        write_yaml(folder.versions, versions(model.device))

        show(f"Reading the photos with {model.model_type} at {plan.input_size} px.")
        progress = not asked.no_progress
        also = [trial.frozen for trial in plan.trials[:1] if trial.cached]
        below_head = Features(model, model.feature_stage, also=also, progress=progress)
        features = below_head.stack(photos.paths)
        is_val = np.array(photos.given_val or self._held_out(features, folder))
        insight = Insight(model, photos, features)
        results = photos.task.results("", "", "", [], [])
        if photos.is_unequal:
            metric = results.shown(record.selected_by, 0)[0]
            show(f"The {photos.task.noun} are very unequal: weighting them, and going by {metric}.")

        search, record.tried = Search(model, photos, is_val, asked, command), []
        for candidate in search.candidates(features, plan.trials):
            record.tried.append(tried := candidate.summary())
            record.chosen = search.best.name
            if candidate is search.best:  # the next trial replaces `features`
                is_unseen = is_val | (candidate.folder is None)
                known = insight.known(model, features, ~is_val, is_unseen)
            record.write(folder.recipe)
            score = " ".join(results.shown(record.selected_by, tried[record.selected_by]))
            show(f"Tried {candidate.trained}: validation {score}, loss {tried['loss']:.3f}")
        show(f"Chose {search.best.trained}.")
        write_results(folder, model, search.best, photos, is_val, insight.review, known, progress)
        remove_trial_weights(folder)

    def _new_plan(self, started: float) -> Plan:
        asked, model, photos = self._asked, self._model, self._photos
        n_photos, only_head = len(photos.photos), asked.only_head
        n_val = sum(photos.given_val) if photos.given_val else self._fraction * n_photos
        if asked.minutes is None:
            trials = [] if only_head else ladder(model, n_photos - n_val, n_photos)
            return Plan(model.preprocessing.size, self.precision, trials[:_TRIALS_UNASKED])
        budget = Budget(model, photos, n_photos - n_val, only_head)
        plan, seconds = budget.plan(asked.minutes, started, asked.input_size is not None)
        steps = sum(trial.updates(n_photos - n_val) for trial in plan.trials)
        work = f"up to about {steps:,} steps of training" if steps else "the head alone"
        show(f"The plan takes {seconds / 60:.1f} minutes: {plan.input_size} px, and {work}.")
        return plan

    def _held_out(self, features: np.ndarray, folder: RunFolder) -> list[bool]:
        """Kept apart from split.csv, which people open and save in spreadsheets."""
        photos, kept = self._photos, folder.held_out
        if self._asked.resume is not None and folder.split.exists() and kept.exists():
            return json.loads(read_text(kept))
        holdout = hold_out(photos.photos, features, self._fraction, self._asked.seed, photos.task)
        kept.unlink(missing_ok=True)
        holdout.write(folder.split, photos.photos)
        write_text(kept, json.dumps(holdout.is_held))
        return holdout.is_held


def gpu_precision(asked: FitOptions, record: Record | None, gpu: int) -> str:
    return _precision(asked, record, "mixed" if gains_from_mixed(gpu) else "fp32", foreign="bf16")


def _precision(asked: FitOptions, record: Record | None, fastest: str, foreign: str) -> str:
    """A run may have begun on the other kind of device, in a precision that is `foreign` here."""
    planned = record.plan["precision"] if record else fastest
    return asked.precision or ("fp32" if planned == foreign else planned)


def _backbone(asked: FitOptions, photos: Collection, value_range: ValueRange | None) -> Model:
    options = asked.for_training()
    seed_globals(asked.seed, Stream.INITIAL_WEIGHTS)
    model = ModelFactory.new(asked.model_type, n_classes=len(photos.class_names))
    set_up(
        model, find_weights(options, chainer.Chain(model=model)), options, value_range=value_range
    )
    if asked.plain_head:
        model.use_plain_head()
    framing = asked.framing or model.preprocessing.framing
    model.preprocessing = dataclasses.replace(model.preprocessing, framing=framing)
    model.class_names, model.task = list(photos.class_names), photos.task
    return model
