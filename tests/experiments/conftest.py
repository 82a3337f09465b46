import json
from pathlib import Path

import pytest
import yaml
from matplotlib.figure import Figure

from cvfinetune.cli import main


@pytest.fixture
def sweeping(jobs, monkeypatch):
    """Runs `cvfinetune sweep` into grid/, without the plots, which would take most of the time."""
    monkeypatch.setattr(Figure, "savefig", lambda *args, **kwargs: None)

    def run(*flags, photos=None):
        words = jobs.arguments("-o grid -e 1", *flags)
        main(["sweep", *([str(photos), *words[3:]] if photos else words)])

    return run


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Writes the folder of a run that has these scores. Further keywords are its options."""
    monkeypatch.chdir(tmp_path)
    count = 0

    def write(score, *, key="accuracy", test=None, photos=None, name=None, **options):
        nonlocal count
        count += 1
        folder = Path(name or f"run{count}")
        options = {"data": "/photos", "model_type": "tiny.Net", "seed": count} | options
        options = {"output": str(folder), "monitor": f"val/main/{key}"} | options
        scores = {f"val/main/{key}": score} | ({f"test/main/{key}": test} if test else {})
        record = {"all": "all", "val": "val", "test": "test", "val_count": 1000, "test_count": 500}
        (folder / "meta").mkdir(parents=True)
        (folder / "meta/args.yml").write_text(yaml.safe_dump(options))
        (folder / "meta/photos.yml").write_text(yaml.safe_dump(record | (photos or {})))
        if score is not None:
            (folder / "evaluation.yml").write_text(yaml.safe_dump(scores))
        rows = [{"epoch": n, "iteration": n, f"val/main/{key}": (score or 1) / n} for n in (2, 1)]
        (folder / "log").write_text(json.dumps(rows[::-1]))
        return folder

    return write
