"""Results as files for spreadsheets and programs."""

import contextlib
import csv
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from cvfinetune._storage import write_text
from cvfinetune.data._table import as_text_cell
from cvfinetune.errors import UserError
from cvfinetune.inference import Evaluation


@contextlib.contextmanager
def csv_rows(path: Path, *header: str) -> Iterator[Callable[..., None]]:
    """Yields a function that writes its arguments as a row. Text never becomes a formula."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    with file:
        writer = csv.writer(file)
        writer.writerow(header)
        yield lambda *cells: writer.writerow(map(_cell, cells))


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.8f}"
    return as_text_cell(value) if isinstance(value, str) else value


def write_scores(evaluation: Evaluation, folder: Path) -> None:
    """scores.json, and predictions.csv with a row for each photo."""
    names = ("accuracy", "balanced_accuracy", "macro_f1", "top5_accuracy", "unknown", "unreadable")
    scores = {name: getattr(evaluation, name) for name in names}
    scores["photos"] = len(evaluation.outcomes)
    scores["per_class"] = {name: score._asdict() for name, score in evaluation.per_class.items()}
    write_text(folder / "scores.json", json.dumps(scores, indent=2))
    with csv_rows(folder / "predictions.csv", "path", "label", "predicted", "probability") as write:
        for outcome in evaluation.outcomes:
            write(outcome.path, outcome.label, outcome.predicted, outcome.probability)
