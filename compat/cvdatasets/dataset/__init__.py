"""Datasets, put together from cooperative mixins."""

from typing import Any

from cvdatasets.dataset.mixins.base import BaseMixin
from cvdatasets.dataset.mixins.image_profiler import ImageProfilerMixin
from cvdatasets.dataset.mixins.parts import (
    BasePartMixin,
    BBCropMixin,
    BBoxMixin,
    PartsInBBMixin,
    UniformPartMixin,
)
from cvdatasets.dataset.mixins.reading import AnnotationsReadMixin
from cvdatasets.dataset.mixins.sampling import IteratorMixin, SamplingMixin, SamplingType
from cvdatasets.dataset.mixins.transform import TransformMixin
from cvfinetune.errors import left_out

__all__ = [
    "AnnotationsReadMixin",
    "BBCropMixin",
    "BBoxMixin",
    "BaseMixin",
    "BasePartMixin",
    "Dataset",
    "ImageProfilerMixin",
    "ImageWrapperDataset",
    "IteratorMixin",
    "PartsInBBMixin",
    "SamplingMixin",
    "SamplingType",
    "TransformMixin",
    "UniformPartMixin",
]
__getattr__ = left_out(
    __name__, "MultiBoxMixin", "Detection is not covered. BBoxMixin gives one box for an image."
)


class ImageWrapperDataset(
    UniformPartMixin, BBCropMixin, PartsInBBMixin, AnnotationsReadMixin, IteratorMixin
):
    """Its examples are `ImageWrapper`s."""


class Dataset(ImageWrapperDataset):
    """Its examples are (uint8 pixels of shape (H, W, 3), parts, label)."""

    def get_example(self, i: int) -> Any:
        return super().get_example(i).as_tuple()
