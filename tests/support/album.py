import csv
from pathlib import Path

import numpy as np
from PIL import Image

import cvfinetune


class Album:
    """Makes photos, and fits tiny.Net to them."""

    def __init__(self, weights):
        self.weights, self.rng = weights, np.random.default_rng(0)

    def blotches(self, tint=None):
        coarse = self.rng.integers(0, 160, (6, 6, 3), dtype=np.uint8)
        if tint is not None:
            coarse[..., tint] += 90
        return Image.fromarray(coarse).resize((32, 32), Image.Resampling.BICUBIC)

    def save(self, image, path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
        return path

    def colours(self, folder="photos", **counts):
        counts = counts or {"red": 12, "green": 12, "blue": 12}
        for tint, (name, count) in enumerate(counts.items()):
            for n in range(count):
                self.save(self.blotches(tint), f"{folder}/{name}/{n}.png")
        return folder

    def fit(self, photos="photos", output="run", **kwargs):
        tiny = {"model_type": "tiny.Net", "weights": self.weights, "no_progress": True}
        return cvfinetune.fit(photos, output, **tiny | kwargs)

    def arguments(self, *words):
        return ["fit", *words, "-mt", "tiny.Net", "--weights", str(self.weights), "--no_progress"]

    def rows(self, path="run/split.csv"):
        with open(path, encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))
