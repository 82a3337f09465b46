"""The accuracy of a head on the same photos in 8 bits, in 12 of 16 bits, and as floats.

python benchmarks/depths.py PHOTOS, with a training split and another. Needs scikit-learn.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from sklearn.linear_model import LogisticRegression

import cvfinetune
from cvfinetune.data import Role, find_value_range, read_image, read_photos
from cvfinetune.features import Features

FORMS = {
    "8 bits": lambda pixels: pixels,
    "12 of 16 bits": lambda pixels: np.rint(pixels * (4095 / 255)).astype(np.uint16),
    "floats from 280 to 320": lambda pixels: (280 + pixels * (40 / 255)).astype(np.float32),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos")
parser.add_argument("--classes", type=int, default=15, help="how many of the first to use")
parser.add_argument("-mt", "--model_type", default="timm/resnet18.a1_in1k")
parser.add_argument("--input_size", type=int, default=128)
args = parser.parse_args()

annotations, model = read_photos(args.photos), cvfinetune.load(args.model_type).model
names = annotations.class_names[: args.classes]
splits = (
    annotations.photos(Role.TRAIN),
    annotations.photos(Role.VAL) + annotations.photos(Role.TEST),
)
train, val = ([photo for photo in split if photo.label in names] for split in splits)
labels, n_train = np.array([photo.label for photo in train + val]), len(train)
print(f"{len(train)} training and {len(val)} validation photos")
for form, convert in FORMS.items():
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{n}.tif") for n in range(len(labels))]
        for photo, path in zip(train + val, paths, strict=True):
            tifffile.imwrite(path, convert(np.asarray(read_image(photo.path))), photometric="rgb")
        for value_range in dict.fromkeys([find_value_range(paths[:n_train]), None]):
            changes = {"size": args.input_size, "value_range": value_range}
            model.preprocessing = dataclasses.replace(model.preprocessing, **changes)
            rows = Features(model, model.feature_stage).stack(paths)
            head = LogisticRegression(max_iter=1000).fit(rows[:n_train], labels[:n_train])
            accuracy = head.score(rows[n_train:], labels[n_train:])
            print(f"{form}, value range {value_range}: {accuracy:.1%}", flush=True)
