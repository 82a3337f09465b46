"""Box plots of the results that Sacred keeps in MongoDB."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from cvfinetune.training.extensions import connect_to_mongodb, mongodb_credentials

__all__ = ["Experiment", "SacredPlotter"]

_logger = logging.getLogger(__name__)


class Experiment:
    """What is left of 0.12's class: `get_creds()` reads MongoDB's login from the environment."""

    get_creds = staticmethod(mongodb_credentials)


class SacredPlotter:
    """Reads the runs in the MongoDB that `creds`, from `Experiment.get_creds()`, open."""

    def __init__(
        self, creds: Mapping[str, str | None], host: str | None = None, port: int | None = None
    ) -> None:
        self.client, name = connect_to_mongodb(creds, host, port)
        self.db = self.client[name]

    def get_values(self, metric: str, query: Mapping[str, Any]) -> list[float]:
        """The metric's last value in each run that matches."""
        runs = [run["_id"] for run in self.db.runs.find(query)]
        series = self.db.metrics.find({"name": metric, "run_id": {"$in": runs}})
        return [entry["values"][-1] for entry in series if entry["values"]]

    def plot(
        self,
        metrics: Sequence[str],
        setups: Iterable[Any],
        query_factory: Callable[[Any], dict[str, Any]],
        setup_to_label: Callable[[Any, list[float]], str],
        include_running: bool = False,
        start_time: str | tuple[int, int, int] | None = None,
        metrics_key: str = "val/main/",
        **plot_kwargs: Any,
    ) -> list[Any]:
        """Axes in the current figure for each metric with values, and a box for each setup."""
        from matplotlib import pyplot

        limits: dict[str, Any] = {} if include_running else {"status": {"$ne": "RUNNING"}}
        if isinstance(start_time, str):
            limits["start_time"] = {"$gte": datetime.fromisoformat(start_time)}
        elif start_time:
            limits["start_time"] = {"$gte": datetime(*start_time)}
        queries = [(setup, query_factory(setup) | limits) for setup in setups]
        columns, drawn = math.ceil(math.sqrt(len(metrics))), []
        for place, metric in enumerate(metrics, 1):
            boxes, labels = [], []
            for setup, query in queries:
                if values := self.get_values(metrics_key + metric, query):
                    boxes.append(values)
                    labels.append(setup_to_label(setup, values))
                else:
                    _logger.warning("No run that matches %s has %s.", query, metrics_key + metric)
            if boxes:
                axes = pyplot.subplot(math.ceil(len(metrics) / columns), columns, place)
                axes.boxplot(boxes, tick_labels=labels, **plot_kwargs)
                axes.set_title(f"Metric: {metric}")
                drawn.append(axes)
        return drawn
