"""Datasets, put together from cooperative mixins."""

from typing import Any

from cvdatasets.dataset.mixins.base import BaseMixin
from cvdatasets.dataset.mixins.reading import AnnotationsReadMixin
from cvdatasets.dataset.mixins.transform import TransformMixin

__all__ = ["AnnotationsReadMixin", "BaseMixin", "Dataset", "ImageWrapperDataset", "TransformMixin"]


class ImageWrapperDataset(AnnotationsReadMixin):
    """Its examples are `ImageWrapper`s."""


class Dataset(ImageWrapperDataset):
    """Its examples are (uint8 pixels of shape (H, W, 3), parts, label)."""

    def get_example(self, i: int) -> Any:
        return super().get_example(i).as_tuple()
