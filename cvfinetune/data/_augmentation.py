"""Random changes to training images."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image

from cvfinetune.errors import UserError, nearest
from cvfinetune.preprocessing import Preprocessing

_CROP_FRACTION = 0.875
_LUMA = np.array([0.299, 0.587, 0.114])


class Augmentation:
    """The named changes, in the order crop, flip, rotation, colour. Draws from `np.random`.

    Args:
        names: `random_crop` and `center_crop` scale the short side to size / 0.875 and cut out a
            square; with neither, the preprocessing frames the image. `random_flip` mirrors left
            and right, `random_rotation` makes 0 to 3 quarter turns, and `color_jitter` scales
            brightness, contrast and saturation.
        brightness: A strength s gives a factor from 1 - s to 1 + s.
        contrast: Likewise.
        saturation: Likewise.

    Examples:
        >>> augment = Augmentation(["random_crop", "random_flip"])
        >>> augment(Image.new("RGB", (80, 60)), Preprocessing(size=32)).size
        (32, 32)
    """

    NAMES = ("random_crop", "random_flip", "random_rotation", "center_crop", "color_jitter")

    def __init__(
        self,
        names: Iterable[str],
        brightness: float = 0.3,
        contrast: float = 0.3,
        saturation: float = 0.3,
    ) -> None:
        self.names = (names,) if isinstance(names, str) else tuple(names)
        for name in self.names:
            if name not in self.NAMES:
                raise UserError(f"--augmentations has no {name!r}. {nearest(name, self.NAMES)}")
        if "random_crop" in self.names and "center_crop" in self.names:
            raise UserError("--augmentations takes random_crop or center_crop, not both.")
        self._strengths = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        for name, strength in self._strengths.items():
            if not 0 <= strength < math.inf:
                raise UserError(f"--{name}_jitter must be 0 or more, not {strength}.")
        self._crops = "random_crop" in self.names or "center_crop" in self.names

    def __repr__(self) -> str:
        strengths = ", ".join(f"{name}={value}" for name, value in self._strengths.items())
        return f"{type(self).__name__}({sorted(self.names)}, {strengths})"

    def __call__(self, image: Image.Image, prepare: Preprocessing) -> Image.Image:
        """A changed RGB image of `prepare`'s size, ready for `prepare.normalize`."""
        image = self._crop(image, prepare) if self._crops else prepare.frame(image)
        if "random_flip" in self.names and np.random.randint(2):
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if "random_rotation" in self.names:
            image = image.rotate(90 * np.random.randint(4))
        if "color_jitter" in self.names:
            image = self._jitter(image)
        return image

    def min_side(self, prepare: Preprocessing) -> int | None:
        """For `read_image`: the short side that suffices, or None to decode in full."""
        if self._crops and prepare.reduced_decode:
            return math.ceil(prepare.size / _CROP_FRACTION)
        return prepare.min_side

    def _crop(self, image: Image.Image, prepare: Preprocessing) -> Image.Image:
        if prepare.framing == "pad":
            image = prepare.frame(image, math.ceil(prepare.size / _CROP_FRACTION))
        side = min(image.size) * _CROP_FRACTION
        across, down = np.random.random(2) if "random_crop" in self.names else (0.5, 0.5)
        left, top = across * (image.width - side), down * (image.height - side)
        box = (left, top, left + side, top + side)
        return image.resize((prepare.size, prepare.size), prepare.resample, box)

    def _jitter(self, image: Image.Image) -> Image.Image:
        """All three changes are affine in RGB, so one pass with their product does them."""
        brightness, contrast, saturation = (
            np.random.uniform(max(0, 1 - strength), 1 + strength)
            for strength in self._strengths.values()
        )
        mean_grey = np.asarray(image.convert("L")).mean()
        matrix = np.empty((3, 4))
        matrix[:, :3] = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
        matrix[:, 3] = (1 - contrast) * mean_grey
        return image.convert("RGB", tuple(brightness * matrix.ravel()))
