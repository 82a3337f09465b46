"""From photos to a calibrated model, in one call."""

import dataclasses
import json
import os
import time
from pathlib import Path
from typing import Any

import chainer
import numpy as np

from cvfinetune import kernels
from cvfinetune._ranks import launched_size, world
from cvfinetune._seeding import Stream, globals_restored, seed_globals
from cvfinetune._storage import RunFolder, write_text, write_yaml
from cvfinetune._text import read_text
from cvfinetune.auto._budget import Budget
from cvfinetune.auto._collection import Collection
from cvfinetune.auto._plan import Plan, ladder
from cvfinetune.auto._record import Record, find_start
from cvfinetune.auto._request import Request
from cvfinetune.auto._results import remove_trial_weights, write_results
from cvfinetune.auto._search import Search
from cvfinetune.data import DataConfig
from cvfinetune.errors import UserError
from cvfinetune.features import Features
from cvfinetune.features._holdout import hold_out
from cvfinetune.finetuner import _input, _machine
from cvfinetune.finetuner._effects import gains_from_bfloat16
from cvfinetune.finetuner._initial_weights import find_weights
from cvfinetune.finetuner._start import claimed_output, resume_command
from cvfinetune.inference import Predictor, load
from cvfinetune.inference._evaluation import percent
from cvfinetune.models import Model, ModelFactory
from cvfinetune.options import Options
from cvfinetune.training.extensions._console import show

_Path = str | os.PathLike[str]
_VAL_FRACTION, _MOST_HELD_OUT = 0.15, 2000


def fit(
    photos: _Path,
    output: _Path | None = None,
    *,
    test: _Path | None = None,
    group: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    skip_bad_images: bool = False,
    val_fraction: float | None = None,
    minutes: float | None = None,
    model_type: str | None = None,
    weights: _Path | None = None,
    input_size: int | str | None = None,
    framing: str | None = None,
    only_head: bool = False,
    seed: int | None = None,
    gpu: int = -1,
    precision: str | None = None,
    deterministic: bool = False,
    overwrite: bool = False,
    resume: bool | _Path = False,
    no_progress: bool = False,
) -> Predictor:
    """Train a classifier on class folders, on train/ and val/ folders, or on a CSV.

    Each keyword is the flag of `cvfinetune fit` that has its name. The run goes into `output`,
    by default .out, and the result is what `cvfinetune.load(output)` would return.
    """
    given = locals()
    asked = {field.name: given[field.name] for field in dataclasses.fields(Request)}
    asked |= {name: asked[name] or None for name in ("skip_bad_images", "only_head")}
    machine = ("output", "gpu", "deterministic", "overwrite", "resume", "no_progress")
    folder = run(Request(**asked), {name: given[name] for name in machine}, time.monotonic())
    return load(folder.path, gpu=gpu)


def run(request: Request, machine: dict[str, object], started: float) -> RunFolder:
    """`machine` has the options that do not bear on the result. The budget runs from `started`."""
    if launched_size() > 1:
        raise UserError("fit runs in one process. Start it without mpiexec, or use train.")
    options, start, record = find_start(request.options(**machine))
    folder = RunFolder(options.output)
    if record and folder.final.exists():
        request.continuing(record.request)
        remove_trial_weights(folder)
        show(f"The run in {folder.path} is finished.")
        return folder
    if record:
        request = request.continuing(record.request)
        options = request.options(**machine | {"output": options.output})
    device = _machine.select_device(options.gpu, world())
    with chainer.using_device(device), globals_restored():
        job = _Job(request, options, device, record)
        with kernels.using_precision(job.precision, device.xp, deterministic=options.deterministic):
            show(f"Back end: {kernels.describe_backend(device.xp)}")
            record = job.checked(record) if record else job.new_record(started)
            with claimed_output(options, start) as folder:
                job.carry_out(record, folder, resume_command(options, 1))
    show(f"The model is in {folder.path}, and its report is {folder.path / 'report.html'}")
    return folder


class _Job:
    """Reads the photos and the backbone. Nothing is written before `carry_out`."""

    def __init__(
        self, request: Request, options: Options, device: Any, record: Record | None
    ) -> None:
        self._request, self._options = request, options
        self._photos = photos = Collection(request)
        self._model = _backbone(request, options, photos.class_names).to_device(device)
        most = min(_VAL_FRACTION, _MOST_HELD_OUT / len(photos.photos))
        self._fraction = request.val_fraction or most
        fastest = "bf16" if gains_from_bfloat16(self._model, device.xp) else "fp32"
        self.precision = record.plan["precision"] if record else request.precision or fastest
        if self.precision == "bf16" and device.xp is not np and not request.precision:
            self.precision = "fp32"  # the run began on a CPU
        show(f"{len(photos.photos):,} photos in {len(photos.class_names):,} classes")

    def new_record(self, started: float) -> Record:
        request, photos, folder = self._request, self._photos, RunFolder(self._options.output)
        inputs = {os.path.realpath(path) for path in (request.photos, request.test) if path}
        is_foreign = folder.split.exists() and not (photos.given_val or self._options.overwrite)
        if is_foreign or os.path.realpath(folder.split) in inputs:
            raise UserError(f"fit would replace {folder.split}. Choose another folder with -o.")
        selected_by = "balanced_accuracy" if photos.is_unequal else "accuracy"
        plan = dataclasses.asdict(self._new_plan(started))
        return Record(
            vars(request), photos.fingerprint(), self._model.model_type, plan, selected_by
        )

    def checked(self, record: Record) -> Record:
        if record.photos != self._photos.fingerprint():
            raise UserError(
                "The photos or their labels have changed since the run began. Start afresh with "
                "--overwrite, which still finds the features in the cache."
            )
        return dataclasses.replace(record, request=vars(self._request))

    def carry_out(self, record: Record, folder: RunFolder, command: str) -> None:
        """A resumed run takes every step again, and finds done what takes long."""
        model, photos, plan = self._model, self._photos, Plan.of(record.plan)
        options = dataclasses.replace(
            self._options, output=str(folder.path), precision=self.precision
        )
        model.preprocessing = dataclasses.replace(model.preprocessing, size=plan.input_size)
        record.write(folder.recipe)
        write_yaml(folder.meta / "versions.yml", _machine.versions(model.device))

        show(f"Reading the photos with {model.model_type} at {plan.input_size} px.")
        progress = not options.no_progress
        also = [trial.frozen for trial in plan.trials[:1] if trial.cached]
        below_head = Features(model, model.stages()[-2].name, also=also, progress=progress)
        features = below_head.stack(photos.paths)
        is_val = np.array(photos.given_val or self._held_out(features, folder))
        if photos.is_unequal:
            show("The classes are very unequal: weighting them, and going by balanced accuracy.")

        search, record.tried = Search(model, photos, is_val, options, command), []
        for candidate in search.candidates(features, plan.trials):
            record.tried.append(tried := candidate.summary())
            record.chosen = search.best.name
            record.write(folder.recipe)
            score = f"{record.selected_by.replace('_', ' ')} {percent(tried[record.selected_by])}"
            show(f"Tried {candidate.trained}: validation {score}, loss {tried['loss']:.3f}")
        show(f"Chose {search.best.trained}.")
        write_results(folder, model, search.best, photos, is_val, progress)
        remove_trial_weights(folder)

    def _new_plan(self, started: float) -> Plan:
        request, model, photos = self._request, self._model, self._photos
        n_photos, only_head = len(photos.photos), bool(request.only_head)
        n_val = sum(photos.given_val) if photos.given_val else self._fraction * n_photos
        if request.minutes is None:
            trials = [] if only_head else ladder(model, n_photos - n_val, n_photos)
            return Plan(model.preprocessing.size, self.precision, trials)
        budget = Budget(model, photos, n_photos - n_val, only_head)
        plan, seconds = budget.plan(request.minutes, started, request.input_size is not None)
        steps = sum(trial.updates(n_photos - n_val) for trial in plan.trials)
        work = f"up to about {steps:,} steps of training" if steps else "the head alone"
        show(f"The plan takes {seconds / 60:.1f} minutes: {plan.input_size} px, and {work}.")
        return plan

    def _held_out(self, features: np.ndarray, folder: RunFolder) -> list[bool]:
        """Kept apart from split.csv, which people open and save in spreadsheets."""
        photos, kept = self._photos, Path(folder.meta, "held_out.json")
        if self._options.resume is not None and folder.split.exists() and kept.exists():
            return json.loads(read_text(kept))
        seed = self._options.seed or 0
        try:
            holdout = hold_out(photos.photos, features, self._fraction, seed)
        except UserError:
            folder.recipe.unlink()  # there is nothing to resume, and the folder is free again
            raise
        kept.unlink(missing_ok=True)
        holdout.write(folder.split, photos.photos)
        write_text(kept, json.dumps(holdout.is_held))
        return holdout.is_held


def _backbone(request: Request, options: Options, class_names: list[str]) -> Model:
    seed_globals(options.seed or 0, Stream.INITIAL_WEIGHTS)
    model = ModelFactory.new(options.model_type, n_classes=len(class_names))
    if weights := find_weights(options, DataConfig({}, options.data), chainer.Chain(model=model)):
        weights.load_into(model, keep_head=False)
    _input.apply_options(options, model, crop=False, reduced_decode=True)
    framing = request.framing or model.preprocessing.framing
    model.preprocessing = dataclasses.replace(model.preprocessing, framing=framing)
    model.class_names = list(class_names)
    return model
