"""What the reading mixin hands to `transform`."""

import os
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from cvfinetune.data import read_image


class ImageWrapper:
    """An image file with its label. It is decoded at first use, upright and at its full size."""

    def __init__(
        self,
        im_path: str | os.PathLike[str],
        label: int,
        parts: Any = None,
        mode: str = "RGB",
        uuid: int | None = None,  # in 0.12, too, this is the index in the dataset
    ) -> None:
        self._im_path = im_path
        self.label, self.parts, self.mode, self.uuid = label, parts, mode, uuid

    @cached_property
    def im(self) -> Image.Image:
        image = read_image(self._im_path)
        return image if image.mode == self.mode else image.convert(self.mode)

    @cached_property
    def im_array(self) -> np.ndarray:
        return np.array(self.im)

    def as_tuple(self) -> tuple[np.ndarray, Any, int]:
        return self.im_array, self.parts, self.label
