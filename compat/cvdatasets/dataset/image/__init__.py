"""An image with its annotations, and its size."""

from cvdatasets.dataset.image.image_wrapper import ImageWrapper
from cvdatasets.dataset.image.size import Size

__all__ = ["ImageWrapper", "Size"]
