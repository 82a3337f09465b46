"""Draws docs/schedules.png."""

from pathlib import Path

from matplotlib.figure import Figure

from cvfinetune import schedules as s

STYLES = ("linear", "cosine", "exponential", "constant")
PANELS = {
    "TriStage": {"": s.TriStage(1, 100)},
    "Annealing": {style: s.Annealing(1, 10, 100, style) for style in STYLES},
    "OneCycle": {shape: s.OneCycle(100, 1, shape=shape) for shape in ("sine", "cosine")},
    "Step": {"": s.Step(1, 0.5, 30)},
    "CosineRestarts": {"": s.CosineRestarts(1, 14, 3)},
    "Constant": {"": s.Constant(1)},
    "Sin": {"": s.Sin(0.2, 1, 40)},
    "Shifted": {"OneCycle, k = 25": s.Shifted(s.OneCycle(100, 1), 25)},
    "Sequence": {"Constant, OneCycle": s.Sequence((s.Constant(0.3), 40), (s.OneCycle(60, 1), 60))},
}

figure = Figure(figsize=(10, 7), layout="constrained")
grid = figure.subplots(3, 3, sharex=True, sharey=True)
for axes, (title, curves) in zip(grid.flat, PANELS.items(), strict=True):
    for label, schedule in curves.items():
        axes.plot([schedule(t) for t in range(120)], label=label)
    axes.set_title(title)
    axes.grid(alpha=0.3)
    if any(curves):
        axes.legend(fontsize="small")
figure.supxlabel("step")
figure.savefig(Path(__file__).with_name("schedules.png"), dpi=80)
