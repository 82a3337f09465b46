"""Results as files for spreadsheets and programs."""

import json
from pathlib import Path

from cvfinetune._storage import write_text
from cvfinetune.data import csv_rows
from cvfinetune.inference import Evaluation


def write_scores(evaluation: Evaluation, folder: Path) -> None:
    """scores.json, and predictions.csv with a row for each photo."""
    names = ("accuracy", "balanced_accuracy", "macro_f1", "top5_accuracy", "unknown", "unreadable")
    scores = {name: getattr(evaluation, name) for name in names}
    scores["calibration_error"] = evaluation.calibration_error
    scores["photos"] = len(evaluation.outcomes)
    scores["per_class"] = {name: score._asdict() for name, score in evaluation.per_class.items()}
    write_text(folder / "scores.json", json.dumps(scores, indent=2))
    with csv_rows(folder / "predictions.csv", "path", "label", "predicted", "probability") as write:
        for outcome in evaluation.outcomes:
            write(outcome.path, outcome.label, outcome.predicted, outcome.probability)
