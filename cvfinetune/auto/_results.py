"""The files of a finished `fit`."""

import json
import shutil
from typing import Any

import numpy as np

from cvfinetune import kernels
from cvfinetune._storage import RunFolder, write_text, write_yaml
from cvfinetune.auto._collection import Collection
from cvfinetune.auto._scores import Score, log_softmax
from cvfinetune.auto._search import Candidate
from cvfinetune.data import Photo, write_photos
from cvfinetune.features import Features
from cvfinetune.inference import Evaluation, judge, percent
from cvfinetune.kernels import arithmetic
from cvfinetune.models import Classifier, Model, infer, save_weights
from cvfinetune.report import write_report, write_scores
from cvfinetune.runs import Run
from cvfinetune.training.extensions import show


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
    if arithmetic().precision != "fp32":
        score = Score.of(_logits(model, validated, progress), score.labels, score.balanced)
    for param in model.clf_layer.params():  # so that every reader of the weights is calibrated
        param.array /= score.temperature
    write_photos(folder.validation, validated)
    metrics = _metrics("val", validated, score.logits, photos)
    log = (
        Run(chosen.folder.path).log if chosen.folder else [{"epoch": 0, "iteration": 0, **metrics}]
    )
    write_text(folder.log, json.dumps(log, indent=4))

    scored, logits = validated, score.logits
    about: dict[str, Any] = {"photos": "the validation split"}
    if photos.test:
        scored, logits = photos.test, _logits(model, photos.test, progress)
        about = {"photos": photos.test_name, "unknown": photos.unknown}
        about["unreadable"] = photos.unreadable
        metrics |= _metrics("test", scored, logits, photos)
    about |= {"model": f"{model.model_type} at {model.preprocessing.size} px"}
    about |= {"weights": str(folder.final), "log": log, "trials": Run(folder.path).trials}
    evaluation = _evaluation(scored, logits, photos, **about)
    write_yaml(folder.evaluation, metrics)
    write_scores(evaluation, folder.path)
    write_report(evaluation, folder.report)
    # Last, because it is what marks a run as finished.
    position = {name: log[-1][name] for name in ("epoch", "iteration")}
    save_weights(folder.final, Classifier(model), temperature=score.temperature, **position)
    scores = ", ".join(f"{name} {percent(value)}" for name, value in evaluation.headline().items())
    show("\n".join([*evaluation.notes(), f"{'Test' if photos.test else 'Validation'}: {scores}"]))


def remove_trial_weights(folder: RunFolder) -> None:
    """A finished run needs only their logs and plots."""
    for trial in map(RunFolder, folder.trials.glob("*")):
        shutil.rmtree(trial.checkpoints, ignore_errors=True)
        for path in trial.path.glob("clf_*.npz"):
            path.unlink()


def _logits(model: Model, photos: list[Photo], progress: bool) -> np.ndarray:
    """In float32, as `predict` computes them, whatever the search has used."""
    *_, below, head = model.stages()
    with kernels.using_precision("fp32", model.xp, deterministic=arithmetic().deterministic):
        features = Features(model, below.name, progress=progress)
        return infer(model, features.stack([photo.path for photo in photos]), start=head.name)


def _evaluation(
    scored: list[Photo], logits: np.ndarray, among: Collection, **about: Any
) -> Evaluation:
    names = dict(enumerate(among.class_names))
    rows = {name: row for row, name in names.items()}
    pairs = zip(scored, logits, strict=True)
    outcomes = [judge(str(photo.path), rows[photo.label], row, names) for photo, row in pairs]
    about = dict.fromkeys(("model", "weights", "photos"), "") | about
    return Evaluation(class_names=among.class_names, outcomes=outcomes, **about)


def _metrics(
    split: str, scored: list[Photo], logits: np.ndarray, photos: Collection
) -> dict[str, float]:
    evaluation = _evaluation(scored, logits, photos)
    names = ("accuracy", "balanced_accuracy", "top5_accuracy", "calibration_error")
    metrics = {name: getattr(evaluation, name) for name in names}
    rows = np.searchsorted(photos.class_names, [photo.label for photo in scored])
    metrics["loss"] = -float(log_softmax(logits)[np.arange(len(rows)), rows].mean())
    return {f"{split}/main/{name}": value for name, value in metrics.items() if value is not None}
