"""TrivialAugment Wide and RandAugment, with torchvision's operations and ranges."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

_TOP_LEVEL = 30
_RAND_OPERATIONS, _RAND_LEVEL = 2, 9


class _Reach(NamedTuple):
    """What the top level does."""

    shear: float
    shift: float  # pixels
    degrees: float
    enhancement: float
    dropped_bits: int


class _Operation(NamedTuple):
    apply: Callable[[Image.Image, float], Image.Image]
    most: float = 0  # of its amount; 0 if it takes none
    signed: bool = True


def trivial_augment(image: Image.Image) -> Image.Image:
    """One operation, at any level."""
    return _changed(image, _Reach(0.99, 32, 135, 0.99, 6), level=None)


def rand_augment(image: Image.Image) -> Image.Image:
    """Two operations at a moderate level, on a square image."""
    for _ in range(_RAND_OPERATIONS):
        image = _changed(image, _Reach(0.3, 150 / 331 * image.width, 30, 0.9, 4), _RAND_LEVEL)
    return image


def _changed(image: Image.Image, reach: _Reach, level: int | None) -> Image.Image:
    operations = _operations(reach)
    apply, most, signed = operations[np.random.randint(len(operations))]
    if not most:
        return apply(image, 0)
    level = np.random.randint(_TOP_LEVEL + 1) if level is None else level
    amount = _amount(most, level)
    return apply(image, -amount if signed and np.random.randint(2) else amount)


def _amount(most: float, level: int) -> float:
    """Rounded as by torch.linspace, since that decides between two pixels now and then."""
    most, step = float(np.float32(most)), float(np.float32(most) / _TOP_LEVEL)
    exact = step * level if level < _TOP_LEVEL / 2 else most - step * (_TOP_LEVEL - level)
    return float(np.float32(exact))


def _operations(reach: _Reach) -> list[_Operation]:
    """The order is part of every seeded result."""

    def enhancing(kind: Any) -> _Operation:
        return _Operation(lambda image, x: kind(image).enhance(1 + x), reach.enhancement)

    return [
        _Operation(lambda image, x: image),
        _Operation(lambda image, x: _affine(image, 1, x, 0, 0, 1, 0), reach.shear),
        _Operation(lambda image, x: _affine(image, 1, 0, 0, x, 1, 0), reach.shear),
        _Operation(lambda image, x: _affine(image, 1, 0, -int(x), 0, 1, 0), reach.shift),
        _Operation(lambda image, x: _affine(image, 1, 0, 0, 0, 1, -int(x)), reach.shift),
        _Operation(lambda image, x: image.rotate(x), reach.degrees),
        enhancing(ImageEnhance.Brightness),
        enhancing(ImageEnhance.Color),
        enhancing(ImageEnhance.Contrast),
        enhancing(ImageEnhance.Sharpness),
        _Operation(
            lambda image, x: ImageOps.posterize(image, 8 - round(x)), reach.dropped_bits, False
        ),
        _Operation(lambda image, x: ImageOps.solarize(image, 255 - int(x)), 255, False),
        _Operation(lambda image, x: ImageOps.autocontrast(image)),
        _Operation(lambda image, x: ImageOps.equalize(image)),
    ]


def _affine(image: Image.Image, *to_source: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, to_source)
