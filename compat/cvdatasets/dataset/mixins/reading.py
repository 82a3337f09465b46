"""The mixin that looks examples up in annotations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cvdatasets.annotation.base import Annotations
from cvdatasets.dataset.image import ImageWrapper
from cvdatasets.dataset.mixins.base import BaseMixin
from cvfinetune import data


class AnnotationsReadMixin(BaseMixin):
    """Its examples are `ImageWrapper`s, with labels counted from 0."""

    def __init__(
        self,
        *,
        uuids: Sequence[str] | np.ndarray,
        annotations: Annotations | data.Annotations,
        mode: str = "RGB",
    ) -> None:
        super().__init__()
        self.uuids = np.asarray(uuids)
        if isinstance(annotations, data.Annotations):
            annotations = Annotations(annotations)
        self._annot = annotations
        self.mode = mode

    def __len__(self) -> int:
        return len(self.uuids)

    def get_example(self, i: int) -> Any:
        return self.image_wrapped(i)

    def image_wrapped(self, i: int) -> ImageWrapper:
        path, label, parts = (self._get(method, i) for method in ("image", "label", "parts"))
        return ImageWrapper(path, int(label), parts, mode=self.mode, uuid=i)

    @property
    def labels(self) -> np.ndarray:
        return np.array([self._get("label", i) for i in range(len(self))])

    def _get(self, method: str, i: int) -> Any:
        return getattr(self._annot, method)(self.uuids[i])
