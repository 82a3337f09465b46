"""The files of a finished `fit`."""

import contextlib
import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np

from cvfinetune import kernels
from cvfinetune._console import show
from cvfinetune._storage import RunFolder, write_text, write_yaml
from cvfinetune.auto._collection import Collection
from cvfinetune.auto._search import Candidate
from cvfinetune.data import Photo, write_photos
from cvfinetune.features import Features, Known
from cvfinetune.finetuner import write_photo_record
from cvfinetune.inference import results_of
from cvfinetune.kernels import arithmetic
from cvfinetune.models import Classifier, Model, infer, save_weights
from cvfinetune.report import write_report, write_scores
from cvfinetune.runs import Run
from cvfinetune.tasks import LabelReview, Results, Score


class Finished(NamedTuple):
    """What is known of the model that is kept. `trial` is its run, if it had one."""

    score: Score
    is_val: np.ndarray
    review: LabelReview
    known: Known
    trial: RunFolder | None


def write_results(
    folder: RunFolder,
    model: Model,
    chosen: Candidate,
    photos: Collection,
    is_val: np.ndarray,
    review: LabelReview,
    known: Known,
    progress: bool,
) -> None:
    """Make `model` the chosen one, and save it."""
    chosen.weights.load_into(model, keep_head=True)
    validated = [photo for photo, val in zip(photos.photos, is_val, strict=True) if val]
    score = chosen.score
    if arithmetic().precision != "fp32":
        logits = _logits(model, validated, progress)
        score = photos.task.score(logits, photos.targets[is_val], photos.is_unequal)
    write_run(
        folder, model, photos, Finished(score, is_val, review, known, chosen.folder), progress
    )


def write_run(
    folder: RunFolder, model: Model, photos: Collection, finished: Finished, progress: bool
) -> None:
    """Calibrate the model, score it and save it."""
    score, is_val, review, known, trial = finished
    validated = [photo for photo, val in zip(photos.photos, is_val, strict=True) if val]
    model.task = score.task
    for param in model.clf_layer.params():  # so that every reader of the weights is calibrated
        param.array /= score.temperature
    trained = [photo for photo, val in zip(photos.photos, is_val, strict=True) if not val]
    write_photo_record(folder, trained, validated, photos.test)
    write_photos(folder.validation, validated, photos.class_names)
    results, metrics = _scored("val", model, validated, score.logits, photos, known)
    log = Run(trial.path).log if trial else [{"epoch": 0, "iteration": 0, **metrics}]
    write_text(folder.log, json.dumps(log, indent=4))

    about: dict[str, Any] = {"photos": "the validation split"}
    if photos.test:
        logits = _logits(model, photos.test, progress)
        results, of_test = _scored("test", model, photos.test, logits, photos, known)
        metrics |= of_test
        about = {"photos": photos.test_name, "unknown": photos.unknown}
        about["trained_on"] = photos.trained_on
    about |= {"weights": str(folder.final), "log": log, "trials": Run(folder.path).trials}
    results = dataclasses.replace(results, unreadable=photos.unreadable, review=review, **about)
    write_yaml(folder.evaluation, metrics)
    write_scores(results, folder)
    write_report(results, folder.report, overwrite=True)  # the guard has seen it
    # Last, because it is what marks a run as finished.
    position = {name: log[-1][name] for name in ("epoch", "iteration")}
    save_weights(
        folder.final, Classifier(model), known.arrays(), temperature=score.temperature, **position
    )
    scores = ", ".join(map(" ".join, results.summary().items()))
    scores = f"{'Test' if photos.test else 'Validation'}: {scores}"
    show("\n".join([*results.verdict(), *results.notes(), scores]))


def remove_trial_weights(folder: RunFolder) -> None:
    """A finished run needs only their logs and plots."""
    for trial in map(RunFolder, folder.trials.glob("*")):
        trial.remove_partial_files()
        for path in (path for path in trial.files() if path.suffix == ".npz"):
            path.unlink()
        with contextlib.suppress(OSError):
            trial.checkpoints.rmdir()


def _logits(model: Model, photos: list[Photo], progress: bool) -> np.ndarray:
    """In float32, as `predict` computes them, whatever the search has used."""
    *_, below, head = model.stages()
    with kernels.using_precision("fp32", model.xp, deterministic=arithmetic().deterministic):
        features = Features(model, below.name, progress=progress)
        return infer(model, features.stack([photo.path for photo in photos]), start=head.name)


def _scored(
    split: str,
    model: Model,
    scored: list[Photo],
    logits: np.ndarray,
    among: Collection,
    known: Known,
) -> tuple[Results, dict[str, float]]:
    """Also their metrics, as a log names them."""
    results = results_of(model, zip(scored, logits, strict=True), known)
    loss = float(model.task.photo_losses(logits, among.encoded(scored)).mean())
    metrics = results.metrics() | {"loss": loss}
    return results, {f"{split}/main/{k}": v for k, v in metrics.items() if v is not None}
