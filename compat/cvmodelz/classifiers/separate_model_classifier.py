"""The classifier around two models."""

from typing import Any

from cvfinetune.errors import UserError, nearest
from cvfinetune.models import Model
from cvmodelz.classifiers.base import Classifier

_COPY_MODES = ("copy", "share", "init")


class SeparateModelClassifier(Classifier):
    """Holds `model` and a copy of it, `separate_model`. A subclass's `forward` says what each sees.

    With `copy_mode="share"` the two have the same arrays, but for a fresh head.
    """

    model_names = ("model", "separate_model")

    def __init__(self, *args: Any, copy_mode: str = "copy", **kwargs: Any) -> None:
        if copy_mode not in _COPY_MODES:
            raise UserError(f"Unknown copy_mode {copy_mode!r}. {nearest(copy_mode, _COPY_MODES)}")
        self.copy_mode = copy_mode
        super().__init__(*args, **kwargs)

    def setup(self, model: Model) -> None:
        super().setup(model)
        self.separate_model = model.copy(mode=self.copy_mode)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must say how its two models are used.")
