"""The mixin that logs what each step of a transform does to an image."""

import contextlib
import logging
from collections.abc import Iterator

import numpy as np

from cvdatasets.dataset.mixins.base import BaseMixin

_logger = logging.getLogger(__name__)


class ImageProfilerMixin(BaseMixin):
    _profile_img_enabled = False

    @contextlib.contextmanager
    def enable_img_profiler(self) -> Iterator[None]:
        before, self._profile_img_enabled = self._profile_img_enabled, True
        try:
            yield
        finally:
            self._profile_img_enabled = before

    def _profile_img(self, img: np.ndarray, tag: str) -> None:
        if self._profile_img_enabled and len(img):
            _logger.info("%s: shape %s, values %.4g to %.4g", tag, img.shape, img.min(), img.max())
