"""0.12's view of annotations: arrays, paths as text, and a factory of datasets."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cvfinetune import data
from cvfinetune.errors import UserError, nearest


class Annotations:
    """Wraps `cvfinetune.data.Annotations`."""

    def __init__(self, core: data.Annotations) -> None:
        self.core = core
        self.uuids = np.array(core.uuids)
        self.train_uuids = np.array(core.train_uuids)
        self.test_uuids = np.array(core.test_uuids)
        self.labels = np.array([core.label(uuid) for uuid in core.uuids], np.int32)

    def __getitem__(self, uuid: str) -> tuple[str, int]:
        return self.image(uuid), self.label(uuid)

    def image(self, uuid: str) -> str:
        return str(self.core.image_path(uuid))

    def label(self, uuid: str) -> int:
        return self.core.label(uuid)

    def parts(self, uuid: str) -> None:
        """Whole images have no parts."""

    def new_dataset(
        self,
        subset: str | None = None,
        dataset_cls: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """A dataset of the "train" or the "test" images, or of all."""
        from cvdatasets.dataset import Dataset  # which imports this module

        subsets = {None: self.uuids, "train": self.train_uuids, "test": self.test_uuids}
        if subset not in subsets:
            raise UserError(f"There is no subset {subset!r}. {nearest(subset, ['train', 'test'])}")
        return (dataset_cls or Dataset)(uuids=subsets[subset], annotations=self, **kwargs)

    def new_train_test_datasets(
        self, dataset_cls: Callable[..., Any] | None = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        train, test = (self.new_dataset(name, dataset_cls, **kwargs) for name in ("train", "test"))
        return train, test
