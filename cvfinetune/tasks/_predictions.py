"""What the predictions of all tasks have in common."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

SHOWN_PREDICTIONS = 24  # in a notebook


class Displayed:
    """In a notebook it shows as pictures and tables."""

    def _repr_html_(self) -> str:
        from cvfinetune.report import as_html

        return as_html(self)


@dataclass(frozen=True, kw_only=True)
class Answered(Displayed):
    """What a model says of one image.

    Attributes:
        unknown: Whether the image is unlike those that the model has learnt from.
        likeness: The number by which that was told, under `reject_unknown`. Higher is more alike.
    """

    unknown: bool = field(default=False, repr=False)
    likeness: float | None = field(default=None, repr=False, compare=False)

    @property
    def status(self) -> str:
        """It is "unknown", or else "unsure", or else "sure"."""
        return "unknown" if self.unknown else "unsure" if getattr(self, "unsure", 0) else "sure"

    @property
    def sureness(self) -> float | None:
        """The probability of what it says, if it has one."""
        return None

    def folders(self) -> list[str]:
        """The names under which the image is sorted."""
        return []

    def words(self) -> list[str]:
        """What it says, in a few short lines."""
        return [f"{name} {float(value):.4g}" for name, value, *_ in self.rows()]

    def rows(self) -> Iterable[tuple[Any, ...]]:
        """Its rows in `predict --csv`, without the path."""
        raise NotImplementedError


class Predictions(Displayed, list[Any]):
    """A list, which keeps the first few images that have no path so that it can show them."""

    def __init__(self, items: Iterable[Any] = (), images: Iterable[tuple[Any, Any]] = ()) -> None:
        super().__init__(items)
        self._images = list(images)

    def __getitem__(self, place: Any) -> Any:
        found = super().__getitem__(place)
        return Predictions(found, self._images) if isinstance(place, slice) else found

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def add(self, prediction: Any, image: Any) -> None:
        if prediction.path is None and len(self) < SHOWN_PREDICTIONS:
            self._images.append((prediction, image))
        self.append(prediction)

    def image_of(self, prediction: Any) -> Any:
        return next((image for own, image in self._images if own is prediction), prediction.path)


@dataclass(frozen=True)
class Numbers(Answered):
    """The outputs of a task that has no prediction of its own."""

    path: str | None
    values: dict[str, float]

    def rows(self) -> Iterable[tuple[Any, ...]]:
        return self.values.items()
