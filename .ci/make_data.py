"""Write a data.yml and a few noisy images of two colours into the working directory."""

from pathlib import Path

import numpy as np
from PIL import Image

rng = np.random.default_rng(0)
for split, count in {"train": 4, "val": 2}.items():
    for name, colour in {"red": (200, 0, 0), "blue": (0, 0, 200)}.items():
        folder = Path("colours", split, name)
        folder.mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(50, size=(40, 48, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")

Path("data.yml").write_text("""\
BASE_DIR: .
DATA_DIR: .
MODEL_DIR: models
MODELS: {}
DATASETS:
  COLOURS: {folder: colours, annotations: ".", annotation_type: FOLDER, n_classes: 2}
PART_TYPES:
  GLOBAL: {feature_suffix: ""}
PARTS: {}
""")
