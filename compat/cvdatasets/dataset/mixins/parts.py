"""Mixins for parts and bounding boxes. They go between `TransformMixin` and the reading mixin."""

from typing import Any, NamedTuple

from cvdatasets.dataset.mixins.base import BaseMixin
from cvfinetune.errors import UserError


class BoundingBox(NamedTuple):
    x: int
    y: int
    w: int
    h: int

    def squared(self) -> "BoundingBox":
        """The square around it, moved in where it would begin before the image does."""
        side = max(self.w, self.h)
        x, y = self.x + self.w // 2 - side // 2, self.y + self.h // 2 - side // 2
        return BoundingBox(max(x, 0), max(y, 0), side, side)


class BBoxMixin(BaseMixin):
    def bounding_box(self, i: int) -> BoundingBox | None:
        box = self._get("bounding_box", i)
        return None if box is None else BoundingBox(*map(int, box))

    def _required_box(self, i: int) -> BoundingBox:
        if (box := self.bounding_box(i)) is None:
            raise UserError(
                f"This dataset needs boxes, and {self._annot.root} has no bounding_boxes.txt."
            )
        return box


class BBCropMixin(BBoxMixin):
    """`crop_to_bb` cuts each image to its box, which `crop_uniform` makes a square."""

    def __init__(
        self, *args: Any, crop_to_bb: bool = False, crop_uniform: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.crop_to_bb, self.crop_uniform = crop_to_bb, crop_uniform

    def bounding_box(self, i: int) -> BoundingBox | None:
        box = super().bounding_box(i)
        return box.squared() if box and self.crop_uniform else box

    def get_example(self, i: int) -> Any:
        image = super().get_example(i)
        return image.crop(*self._required_box(i)) if self.crop_to_bb else image


class BasePartMixin(BaseMixin):
    """`ratio` is the first of the part type's `scales`."""

    def __init__(self, *args: Any, ratio: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.ratio = ratio


class PartsInBBMixin(BasePartMixin, BBoxMixin):
    """`parts_in_bb` hides the parts whose middle is outside the box."""

    def __init__(self, *args: Any, parts_in_bb: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.parts_in_bb = parts_in_bb

    def get_example(self, i: int) -> Any:
        image = super().get_example(i)
        return image.hide_parts_outside_bb(*self._required_box(i)) if self.parts_in_bb else image


class UniformPartMixin(BasePartMixin):
    """`uniform_parts` puts the cells of a grid in place of the annotated parts."""

    def __init__(self, *args: Any, uniform_parts: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.uniform_parts = uniform_parts

    def get_example(self, i: int) -> Any:
        image = super().get_example(i)
        return image.uniform_parts(self.ratio) if self.uniform_parts else image
