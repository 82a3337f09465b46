from pathlib import Path

import counting
import numpy as np
import pytest
from PIL import Image

import cvfinetune
from cvfinetune.cli import main


@pytest.fixture
def counted(album):
    lines = ["path,moths"]
    for n in range(40):
        pixels = np.asarray(album.blotches()) // 4
        pixels[: 6 * (n % 5)] += 150
        lines.append(f"{album.save(Image.fromarray(pixels), f'photos/{n}.png')},{n % 5}")
    Path("photos.csv").write_text("\n".join(lines))
    return "photos.csv"


def test_a_task_from_one_file_is_fitted_stored_and_used(album, counted):
    main(album.arguments(counted, "--task", "counting", "-o", "run"))
    main(["predict", "run", "photos", "--csv", "counts.csv"])
    assert isinstance(cvfinetune.load("run/clf_final.npz").model.task, counting.Counting)
    rows = album.rows("counts.csv")
    errors = [abs(float(row["value"]) - int(Path(row["path"]).stem) % 5) for row in rows]
    assert {row["target"] for row in rows} == {"moths"}
    assert np.mean(errors) < 0.6  # always guessing 2 is off by 1.2
    assert "count error" in Path("run/report.html").read_text()


def test_the_docs_show_this_task():
    code = Path(counting.__file__).read_text().split("\n", 2)[2]
    assert code in (Path(__file__).parents[2] / "docs/tasks.md").read_text()
