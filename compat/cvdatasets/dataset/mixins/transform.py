"""The mixin through which a program turns an image into an example."""

import abc
from typing import Any

import chainer

from cvdatasets.dataset.image import ImageWrapper, Size
from cvdatasets.dataset.image.size import SizeLike
from cvdatasets.dataset.mixins.base import BaseMixin


class TransformMixin(BaseMixin, abc.ABC):
    """Put it before the reading mixin, and override `transform`.

    In train mode `size` and `part_size` are larger than given, to leave room for a random crop.
    """

    def __init__(
        self, size: SizeLike, part_size: SizeLike | None = None, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._size = Size(size)
        self._part_size = Size(size if part_size is None else part_size)

    @abc.abstractmethod
    def transform(self, im_obj: ImageWrapper) -> Any:
        """The example for this image."""

    def get_example(self, i: int) -> Any:
        return self.transform(super().get_example(i))

    @property
    def size(self) -> Size:
        return _before_crop(self._size)

    @size.setter
    def size(self, value: SizeLike) -> None:
        self._size = Size(value)

    @property
    def part_size(self) -> Size:
        return _before_crop(self._part_size)

    @part_size.setter
    def part_size(self, value: SizeLike) -> None:
        self._part_size = Size(value)


def _before_crop(size: Size) -> Size:
    return size // 0.875 if chainer.config.train else size
