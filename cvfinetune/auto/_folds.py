"""Cross-validation of heads on frozen features, so that all photos have a say in a choice."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from cvfinetune.auto._collection import Collection
from cvfinetune.features import deal_folds
from cvfinetune.models import Model
from cvfinetune.tasks import Heads, Regularisation, Score

VALIDATION, UNSCORED = 0, -1
_MORE_FOLDS = 5
_ENOUGH_SCORED = 1500  # photos, after which no further fold is scored
_SAMPLE, _SAMPLE_FOR_EACH, _FEWEST_FOR_EACH = 400, 10, 3


@dataclass(frozen=True)
class Folds:
    """Some of the photos, each with its fold. The validation photos are the fold `VALIDATION`.

    Attributes:
        places: Of those photos in the collection.
        numbers: Their folds. `UNSCORED` photos only train.
    """

    photos: Collection
    places: np.ndarray
    numbers: np.ndarray

    @classmethod
    def of_split(cls, photos: Collection, is_val: np.ndarray) -> Self:
        """With no fold but the validation photos."""
        return cls(photos, np.arange(len(is_val)), np.where(is_val, VALIDATION, UNSCORED))

    @classmethod
    def dealt(
        cls, photos: Collection, places: np.ndarray, features: np.ndarray, is_val: Any, seed: int
    ) -> Self:
        """`features` and `is_val` are of the photos at `places`. Near-copies share a fold."""
        numbers = np.full(len(places), VALIDATION)
        learns = ~np.broadcast_to(is_val, len(places))
        trained = [photos.photos[n] for n in places[learns]]
        dealt = deal_folds(trained, features[learns], _MORE_FOLDS, seed, photos.task, strict=False)
        numbers[learns] = np.add(dealt, 1)
        # A fold cannot be scored on a stratum that no other fold would teach.
        strata = photos.strata[places]
        spread = Counter(name for name, _ in set(zip(strata[learns], dealt, strict=True)))
        numbers[learns & np.isin(strata, [name for name in spread if spread[name] == 1])] = UNSCORED
        return cls(photos, places, numbers)

    @property
    def scored(self) -> np.ndarray:
        """Whether each has an out-of-fold prediction."""
        sizes = np.bincount(self.numbers[self.numbers != UNSCORED])
        last = np.searchsorted(np.cumsum(sizes), _ENOUGH_SCORED)
        return (self.numbers != UNSCORED) & (self.numbers <= last)

    @property
    def learnable(self) -> np.ndarray:
        """Whether a head may learn from each. It never does from a user's own validation photos."""
        return (self.numbers != VALIDATION) | (not self.photos.given_val)

    def heads(self, model: Model, features: np.ndarray, among: np.ndarray) -> Heads:
        """`features` has a row for each of `places`, and `among` picks those to learn from."""
        photos = self.photos
        targets = photos.targets[self.places[among]]
        return photos.task.heads(model, features[among], targets, photos.is_unequal)

    def logits(
        self, model: Model, features: np.ndarray, regularisations: Sequence[Regularisation]
    ) -> np.ndarray:
        """For each regularisation, the out-of-fold logits of the scored photos."""
        scored = self.scored
        logits = np.zeros((len(regularisations), len(scored), model.n_classes), np.float32)
        for number in np.unique(self.numbers[scored]):
            inside = self.numbers == number
            heads = self.heads(model, features, self.learnable & ~inside)
            logits[:, inside] = [heads.solved(each)(features[inside]) for each in regularisations]
        return logits[:, scored]

    def score(self, logits: Any, among: np.ndarray | None = None) -> Score:
        """Of the logits of the scored photos, or of those that `among` marks."""
        photos, places = self.photos, self.places[self.scored if among is None else among]
        return photos.task.score(logits, photos.targets[places], photos.is_unequal)

    def judged(self, model: Model, features: np.ndarray) -> Score:
        """How good these features are, by the usual head."""
        usual = self.photos.task.heads.regularisations[:1]
        return self.score(self.logits(model, features, usual)[0])

    def misfit(self, score: Score, among: np.ndarray | None = None) -> float:
        """The loss over that of guessing: 0 for a perfect model, and 1 for a useless one."""
        guessing = self.score(np.zeros_like(score.logits), among)
        return score.figures["loss"] / max(guessing.figures["loss"], 1e-12)


def sample_of(photos: Collection, seed: int) -> np.ndarray:
    """The places of enough training photos for a comparison, with each stratum in its share."""
    strata = photos.strata[: len(photos.training_paths)]
    sizes = np.bincount(strata)
    share = max(_SAMPLE, _SAMPLE_FOR_EACH * len(sizes)) / len(strata)
    room, kept = np.maximum(np.ceil(share * sizes), _FEWEST_FOR_EACH), []
    for place in np.random.default_rng(seed).permutation(len(strata)):
        if room[strata[place]]:
            room[strata[place]] -= 1
            kept.append(place)
    return np.sort(kept)
