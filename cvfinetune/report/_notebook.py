"""What a notebook shows of evaluations, predictions and heatmaps."""

from typing import Any

from cvfinetune.inference import Heatmap
from cvfinetune.report._html import rendered
from cvfinetune.report._terms import terms_of
from cvfinetune.tasks import SHOWN_PREDICTIONS, Predictions, Results


def as_html(shown: Any) -> str:
    if isinstance(shown, Results):
        return rendered("notebook.html", evaluation=shown, terms=terms_of(shown))
    if isinstance(shown, Heatmap):
        return rendered("notebook.html", heatmap=shown)
    every = shown if isinstance(shown, Predictions) else Predictions([shown])
    pairs = [(each, every.image_of(each)) for each in every[:SHOWN_PREDICTIONS]]
    return rendered("notebook.html", predictions=pairs, total=len(every))
