"""The files of a finished `fit`."""

import contextlib
import dataclasses
import json
from typing import Any

import numpy as np

from cvfinetune import kernels
from cvfinetune._console import show
from cvfinetune._storage import RunFolder, write_text, write_yaml
from cvfinetune.auto._collection import Collection
from cvfinetune.auto._search import Candidate
from cvfinetune.data import Photo, write_photos
from cvfinetune.features import Features
from cvfinetune.finetuner import write_photo_record
from cvfinetune.inference import results_of
from cvfinetune.kernels import arithmetic
from cvfinetune.models import Classifier, Model, infer, save_weights
from cvfinetune.report import write_report, write_scores
from cvfinetune.runs import Run
from cvfinetune.tasks import Results


def write_results(
    folder: RunFolder,
    model: Model,
    chosen: Candidate,
    photos: Collection,
    is_val: np.ndarray,
    progress: bool,
) -> None:
    """Make `model` the chosen one, calibrated. Then score it, and save it."""
    chosen.weights.load_into(model, keep_head=True)
    validated = [photo for photo, val in zip(photos.photos, is_val, strict=True) if val]
    score = chosen.score
    if arithmetic().precision != "fp32" and not chosen.is_out_of_fold:
        logits = _logits(model, validated, progress)
        score = photos.task.score(logits, photos.targets[is_val], photos.is_unequal)
    model.task = score.task
    for param in model.clf_layer.params():  # so that every reader of the weights is calibrated
        param.array /= score.temperature
    trained = [photo for photo, val in zip(photos.photos, is_val, strict=True) if not val]
    write_photo_record(folder, trained, validated, photos.test)
    write_photos(folder.validation, validated, photos.class_names)
    results, metrics = _scored("val", model, validated, score.logits, photos)
    log = (
        Run(chosen.folder.path).log if chosen.folder else [{"epoch": 0, "iteration": 0, **metrics}]
    )
    write_text(folder.log, json.dumps(log, indent=4))

    about: dict[str, Any] = {"photos": "the validation split"}
    if photos.test:
        logits = _logits(model, photos.test, progress)
        results, of_test = _scored("test", model, photos.test, logits, photos)
        metrics |= of_test
        about = {"photos": photos.test_name, "unknown": photos.unknown}
        about["trained_on"] = photos.trained_on
    about |= {"weights": str(folder.final), "log": log, "trials": Run(folder.path).trials}
    results = dataclasses.replace(results, unreadable=photos.unreadable, **about)
    write_yaml(folder.evaluation, metrics)
    write_scores(results, folder)
    write_report(results, folder.report, overwrite=True)  # the guard has seen it
    # Last, because it is what marks a run as finished.
    position = {name: log[-1][name] for name in ("epoch", "iteration")}
    save_weights(folder.final, Classifier(model), temperature=score.temperature, **position)
    scores = ", ".join(map(" ".join, results.summary().items()))
    show("\n".join([*results.notes(), f"{'Test' if photos.test else 'Validation'}: {scores}"]))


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
    split: str, model: Model, scored: list[Photo], logits: np.ndarray, among: Collection
) -> tuple[Results, dict[str, float]]:
    """Also their metrics, as a log names them."""
    results = results_of(model, zip(scored, logits, strict=True))
    loss = float(model.task.photo_losses(logits, among.encoded(scored)).mean())
    metrics = results.metrics() | {"loss": loss}
    return results, {f"{split}/main/{k}": v for k, v in metrics.items() if v is not None}
