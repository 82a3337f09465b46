"""Helpers for images and iterators."""

import contextlib
import os
from typing import Any

import numpy as np
from PIL import Image

from cvdatasets.utils.transforms import color_jitter, rescale
from cvfinetune.data import Loader
from cvfinetune.data import read_image as _read_image
from cvfinetune.errors import UserError

__all__ = ["color_jitter", "new_iterator", "read_image", "rescale"]


class attr_dict(dict[str, Any]):
    """A dictionary whose items can be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def pretty_print_dict(dictionary: dict[str, Any]) -> str:
    """The items as `key=value`, separated by commas."""
    return ", ".join(f"{key}={value}" for key, value in dictionary.items())


def read_image(im_path: str | os.PathLike[str], n_retries: int = 5) -> Image.Image:
    """The upright RGB image. It tries `n_retries` times, for the sake of network file systems."""
    for _ in range(n_retries - 1):
        with contextlib.suppress(UserError):
            return _read_image(im_path)
    return _read_image(im_path)


def new_iterator(
    data: Any,
    n_jobs: int,
    batch_size: int,
    repeat: bool = True,
    shuffle: bool = True,
    **kwargs: Any,
) -> tuple[Loader, int]:
    """A `Loader`, which gets the further keywords, and its batches in an epoch."""
    if "seed" not in kwargs:
        kwargs["seed"] = int(np.random.randint(2**31))
    loader = Loader(data, batch_size, n_jobs=n_jobs, repeat=repeat, shuffle=shuffle, **kwargs)
    return loader, loader.batches_per_epoch
