"""Write scikit-learn's 1,797 handwritten digits as FOLDER/{train,val}/<digit>/<number>.png."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, nargs="?", default=Path("demo/digits"))
folder = parser.parse_args().folder

digits = load_digits()
pixels = np.round(digits.images * 255 / 16).astype(np.uint8)  # the scans count from 0 to 16
train, val = train_test_split(
    np.arange(len(pixels)), test_size=0.2, stratify=digits.target, random_state=0
)
for split, indices in {"train": train, "val": val}.items():
    for index in indices:
        path = folder / split / str(digits.target[index]) / f"{index:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[index]).save(path)
print(f"Wrote {len(train)} training and {len(val)} validation images to {folder}.")
