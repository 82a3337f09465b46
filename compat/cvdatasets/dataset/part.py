"""The parts of an image: points, or boxes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from cvdatasets.utils import rescale
from cvfinetune.errors import UserError

_DEFAULT_RATIO = 0.35


@dataclass(frozen=True)
class Part:
    """A box with its top left corner at (x, y), or without `w` and `h` the point (x, y)."""

    id: int
    x: int
    y: int
    w: int | None = None
    h: int | None = None
    is_visible: bool = True

    @classmethod
    def of(cls, image: Image.Image, row: Any, side: int | None, center_cropped: bool) -> "Part":
        """From a line of part_locs.txt, whose numbers are for an image of `side` pixels."""
        row = np.array(row, int)
        if side and side > 0:
            row[1:3] = rescale(image, row[1:3], side, center_cropped)
            if len(row) == 5:
                row[3:] = rescale(image, row[3:], side, center_cropped, no_offset=True)
        id, x, y, *rest = row.tolist()
        if len(rest) == 1:
            return cls(id, x, y, is_visible=bool(rest[0]))
        return cls(id, x, y, rest[0], rest[1], is_visible=min(rest) > 0)

    @property
    def xy(self) -> np.ndarray:
        return np.array([self.x, self.y])

    @property
    def middle(self) -> np.ndarray:
        return self.xy + np.array([self.w or 0, self.h or 0]) // 2

    @property
    def as_annotation(self) -> np.ndarray:
        rest = [self.is_visible] if self.w is None else [self.w, self.h]
        return np.array([self.id, self.x, self.y, *rest])

    def crop(self, pixels: np.ndarray, ratio: float | None = None) -> np.ndarray:
        """The box, or `ratio` of each side around the point, padded with the image's edge.

        The middle of the image stands in for a hidden part, so that all images have equally many.
        """
        sides = np.array(pixels.shape[1::-1])
        if self.w is not None and self.h is not None and min(self.w, self.h) > 0:
            size, corner = np.array([self.w, self.h]), self.xy
        elif self.w is None and ratio is not None and ratio < 0:
            raise UserError("These parts are points: give them a size, such as `scales: [0.31]`.")
        else:
            share = ratio if ratio and ratio > 0 else _DEFAULT_RATIO
            size = np.maximum((sides * share).astype(int), 1)
            corner = self.xy - size // 2
        if not self.is_visible:
            corner = sides // 2 - size // 2
        columns, rows = (np.arange(start, start + n) for start, n in zip(corner, size, strict=True))
        return pixels.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")


def uniform_parts(image: Image.Image, ratio: float) -> list[Part]:
    """Row by row, as many equal cells as fit if each has `ratio` of the image's sides."""
    columns, rows = (side // max(math.floor(side * ratio), 1) for side in image.size)
    w, h = image.width // columns, image.height // rows
    return [Part(i, i % columns * w, i // columns * h, w, h) for i in range(columns * rows)]
