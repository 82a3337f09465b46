import numpy as np
import old_weights
import pytest
from PIL import Image

DATA_YML = """
DATASETS: {BIRDS: {folder: .}}
PART_TYPES:
  UNI2x2: {is_uniform: true, rescale_size: -1, scales: [0.5]}
  GT: {rescale_size: -1, scales: [0.31]}
"""


@pytest.fixture
def birds(tmp_path):
    """The data.yml of ten images in three folds, with three points and a box each."""
    root = tmp_path / "birds"
    (root / "images").mkdir(parents=True)
    (root / "parts").mkdir()
    for i in range(10):
        Image.fromarray(np.roll(old_weights.picture(), 5 * i)).save(root / f"images/{i}.png")
    points = ["1 2.5 3.0 1", "2 0.0 0.0 0", "3 28 19 1"]
    files = {
        "images.txt": [f"{i} {i}.png" for i in range(10)],
        "labels.txt": [5, 5, 7, 7, 5, 5, 5, 5, 7, 5],
        "tr_ID.txt": [0, 1, 0, 1, 2, 2, 2, 2, 2, 1],
        "zoom.txt": range(10),
        "bounding_boxes.txt": [f"{i} 1.0 2.0 28.9 18" for i in reversed(range(10))],
        "parts/part_locs.txt": [f"{i} {point}" for i in range(10) for point in points],
        "data.yml": [DATA_YML],
    }
    for name, lines in files.items():
        (root / name).write_text("".join(f"{line}\n" for line in lines))
    return root / "data.yml"
