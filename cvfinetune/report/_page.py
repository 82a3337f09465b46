"""report.html: one page that needs no other file, no network and no script."""

import base64
import io
import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

import jinja2

from cvfinetune._storage import replacing
from cvfinetune.data import read_image
from cvfinetune.errors import UserError
from cvfinetune.inference import NO_CLASS, Evaluation, percent
from cvfinetune.training.extensions import Curves, draw

_PAIRS, _MISTAKES, _THUMBNAIL_SIDE = 20, 48, 240
_THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


def write_report(evaluation: Evaluation, path: str | os.PathLike[str]) -> None:
    """Write the scores, the run's curves, the confusion matrix and the worst mistakes as HTML.

    Args:
        evaluation: What `Predictor.evaluate` returned.
        path: The file to write. It needs no other, and no network.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "thumbnail": _thumbnail}
    confusion = evaluation.confusion
    mistakes = [outcome for outcome in evaluation.outcomes if outcome.label != outcome.predicted]
    page = environment.get_template("report.html").render(
        evaluation=evaluation,
        headline=evaluation.headline(),
        notes=evaluation.notes(),
        per_class=evaluation.per_class,
        curves=_curves(evaluation.log),
        coverage=_coverage(evaluation),
        thresholds={p: evaluation.answered(p) for p in _THRESHOLDS},
        matrix=_matrix(evaluation),
        pairs=[(*pair, n) for pair, n in confusion.most_common() if pair[0] != pair[1]][:_PAIRS],
        n_mistakes=len(mistakes),
        mistakes=sorted(mistakes, key=lambda outcome: outcome.label_probability)[:_MISTAKES],
        no_class=NO_CLASS,
    )
    with replacing(Path(path).expanduser()) as file:
        file.write(page.encode(errors="replace"))  # a file's name need not be valid Unicode


def _matrix(evaluation: Evaluation) -> dict[str, Any]:
    """Only cells with photos are listed, so the page grows with the photos and not the square."""
    per_class, confusion = evaluation.per_class, evaluation.confusion
    columns: list[str | None] = list(per_class)
    if any(predicted is None for _, predicted in confusion):
        columns.append(None)
    place = {name: n for n, name in enumerate(columns)}
    cells = [
        {
            "row": place[label],
            "column": place[predicted],
            "count": count,
            "share": count / per_class[label].photos,
            "title": f"{label} taken for {predicted or NO_CLASS}: {count} of "
            f"{per_class[label].photos}",
        }
        for (label, predicted), count in confusion.items()
    ]
    return {"columns": columns, "cells": cells, "digits": len(str(max(confusion.values())))}


def _curves(log: list[dict[str, Any]]) -> dict[str, str]:
    images = {}
    for name in ("accuracy", "loss"):
        keys = {"training": f"main/{name}", "validation": f"val/main/{name}"}
        curves = {
            split: points
            for split, key in keys.items()
            if (
                points := [
                    (row["epoch"], row[key])
                    for row in log
                    if key in row and row.get("iteration") != 0
                ]
            )
        }
        if curves:
            images[name] = _plot(curves, "epoch", name)
    return images


def _coverage(evaluation: Evaluation) -> str:
    """Accuracy as the photos are taken in, the surest first."""
    ranked = sorted(evaluation.outcomes, key=lambda outcome: -outcome.probability)
    hits = itertools.accumulate(outcome.label == outcome.predicted for outcome in ranked)
    points = [(100 * n / len(ranked), 100 * right / n) for n, right in enumerate(hits, 1)]
    return _plot({"surest first": points}, "photos answered, %", "accuracy on them, %")


def _plot(curves: Curves, x_name: str, y_name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        draw(path := Path(folder, "plot.png"), curves, x_name, y_name)
        return _address("png", path.read_bytes())


def _thumbnail(path: str) -> str | None:
    try:
        image = read_image(path, _THUMBNAIL_SIDE)
    except UserError:  # it has gone since it was scored
        return None
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(buffer := io.BytesIO(), "JPEG", quality=80, comment=b"")
    return _address("jpeg", buffer.getvalue())


def _address(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
