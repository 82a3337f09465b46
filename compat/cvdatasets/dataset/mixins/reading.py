"""The mixin that looks examples up in annotations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cvdatasets.annotation.base import Annotations
from cvdatasets.dataset.image import ImageWrapper
from cvdatasets.dataset.mixins.base import BaseMixin
from cvfinetune import data
from cvfinetune.errors import UserError, first_few


class AnnotationsReadMixin(BaseMixin):
    """Its examples are `ImageWrapper`s, with labels counted from 0."""

    value_range: tuple[float, float] | None = None  # the finetuner sets the model's

    def __init__(
        self,
        *,
        uuids: Sequence[str] | np.ndarray,
        annotations: Annotations | data.Annotations,
        mode: str = "RGB",
        part_rescale_size: int | None = None,
        center_cropped: bool = True,
        **untaken: Any,
    ) -> None:
        if untaken:
            raise UserError(
                f"{type(self).__name__} does not take {first_few(untaken)}. For parts, put "
                "UniformPartMixin before AnnotationsReadMixin among its bases."
            )
        super().__init__()
        self.uuids = np.asarray(uuids)
        self._annot = self.adopt_annotations(annotations)
        self.mode = mode
        self.part_rescale_size, self.center_cropped = part_rescale_size, center_cropped

    @staticmethod
    def adopt_annotations(annotations: Annotations | data.Annotations) -> Annotations:
        """Through this the finetuner, which knows only the core's class, gets its `annot`."""
        return (
            Annotations(annotations) if isinstance(annotations, data.Annotations) else annotations
        )

    def __len__(self) -> int:
        return len(self.uuids)

    def get_example(self, i: int) -> Any:
        return self.image_wrapped(i)

    def image_wrapped(self, i: int) -> ImageWrapper:
        path, label, parts = (self._get(method, i) for method in ("image", "label", "parts"))
        frame = self.part_rescale_size, self.center_cropped
        return ImageWrapper(path, int(label), parts, self.mode, i, *frame, self.value_range)

    @property
    def n_parts(self) -> int:
        return 0 if self._annot.part_locs is None else self._annot.part_locs.shape[1]

    @property
    def labels(self) -> np.ndarray:
        return np.array([self._get("label", i) for i in range(len(self))])

    def _get(self, method: str, i: int) -> Any:
        return getattr(self._annot, method)(self.uuids[i])
