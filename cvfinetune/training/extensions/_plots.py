"""Curves as PNG files."""

import io
import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import chainer
from chainer.training import Trainer

from cvfinetune._storage import refresh

Curves = dict[str, list[tuple[float, float]]]
_PAUSE_SECONDS = 20


def draw(path: Path, curves: Curves, x_name: str, y_name: str, log_if_wide: bool = False) -> None:
    from matplotlib.figure import Figure  # slow to import, and pyplot would pick a GUI
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4.2))
    axes = figure.add_axes((0.12, 0.12, 0.85, 0.84), xlabel=x_name, ylabel=y_name)
    lines = [
        axes.plot(*zip(*points, strict=True), marker="." if len(points) < 60 else "")[0]
        for points in curves.values()
    ]
    peaks = [max(y for _, y in points) for points in curves.values()]
    peaks = [peak for peak in peaks if 0 < peak < math.inf]
    if log_if_wide and peaks and max(peaks) > 20 * min(peaks):
        axes.set_yscale("log", nonpositive="mask")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    for text in axes.legend(lines, list(curves)).get_texts():
        text.set_parse_math(False)
    figure.savefig(image := io.BytesIO(), format="png", metadata={"Software": "cvfinetune"})
    refresh(path, image.getvalue())


class LogPlots(chainer.training.Extension):
    """Draws keys of the log by epoch, into one file for each name."""

    def __init__(self, plots: Mapping[str, Iterable[str]]) -> None:
        self._plots = plots
        self._next_time = 0.0

    def initialize(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._next_time = time.monotonic() + _PAUSE_SECONDS

    def __call__(self, trainer: Trainer) -> None:
        if time.monotonic() >= self._next_time:  # drawing could outlast a short epoch
            self.finalize()
            trainer.get_extension("RateReport").draw()
            self._next_time = time.monotonic() + _PAUSE_SECONDS

    def finalize(self) -> None:
        rows = self._trainer.get_extension("LogReport").log
        for name, keys in self._plots.items():
            curves = {key: [(row["epoch"], row[key]) for row in rows if key in row] for key in keys}
            if curves := {key: points for key, points in curves.items() if points}:
                draw(Path(self._trainer.out, f"{name}.png"), curves, "epoch", name)
