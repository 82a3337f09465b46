"""The inputs for which old_outputs.json holds what cvfinetune 0.12 and its companions computed.

They were cvmodelz 0.4.0, cvdatasets 0.12.3 and chainer_addons 0.10.0, on a CPU and without OpenCV.
"""

import json
import zlib
from pathlib import Path

import numpy as np


def outputs():
    return json.loads(Path(__file__).with_name("old_outputs.json").read_text())


def tensor(key, shape):
    draws, name = np.random.RandomState(zlib.crc32(key.encode())), key.rpartition("/")[2]
    if name == "N":
        return np.zeros(shape, np.int64)
    if name in ("gamma", "avg_var"):
        return draws.uniform(0.7, 1.1, shape).astype(np.float32)
    array = np.empty(shape, np.float32)
    deviation = np.sqrt(1.5 / array[0].size) if name == "W" else 0.05
    for rows in np.array_split(array, array.size // 2**20 + 1):  # in parts that fit the cache
        rows[:] = draws.standard_normal(rows.shape) * deviation
    return array


def digest(shapes):
    """Stands for a file's keys and shapes."""
    return zlib.crc32(json.dumps(shapes, sort_keys=True).encode())


def probe(size):
    return np.random.RandomState(size).standard_normal((1, 3, size, size)).astype(np.float32)


def picture():
    return np.random.RandomState(0).randint(0, 256, (21, 30, 3)).astype(np.uint8)
