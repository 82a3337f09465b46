"""The recipe's numbers: which trials there are, and how each trains."""

import math
from dataclasses import dataclass
from typing import Any, Self

from cvfinetune.features import FeatureCache, entry_bytes, has_tokens
from cvfinetune.models import Model

_DEPTHS = (0.25, 0.5, 1.0)  # of the stages that have weights; the lowest always stays frozen
_FEWEST_UPDATES, _EPOCHS = 300, (4, 8)


@dataclass(frozen=True)
class Trial:
    """One run that trains all stages above the stage `frozen`."""

    frozen: str
    first_trained: str
    epochs: int
    batch_size: int
    rate: float
    head_rate: float
    token_share: float
    cached: bool

    @property
    def name(self) -> str:
        return f"from_{self.first_trained}"

    def updates(self, n_photos: float) -> int:
        return self.epochs * math.ceil(n_photos / self.batch_size)


@dataclass(frozen=True)
class Plan:
    """All that the machine or a clock has a say in. A resumed run keeps its own."""

    input_size: int
    precision: str
    trials: list[Trial]

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        trials = [Trial(**trial) for trial in stored["trials"]]
        return cls(stored["input_size"], stored["precision"], trials)


def ladder(model: Model, n_train: float, n_photos: int) -> list[Trial]:
    """Ever deeper trials, for the model at its present input size."""
    stages = model.stages()
    weighted = [n for n, stage in enumerate(stages[:-1]) if stage.links]
    counts = {min(math.ceil(depth * len(weighted)), len(weighted) - 1) for depth in _DEPTHS}
    trials, capacity = list[Trial](), FeatureCache().capacity()
    for first in (weighted[-count] for count in sorted(counts) if count > 0):
        frozen = stages[first - 1].name
        tokens = has_tokens(model, frozen)
        batch_size = 16
        epochs = math.ceil(_FEWEST_UPDATES / math.ceil(n_train / batch_size))
        cached = n_photos * entry_bytes(model, frozen) <= 0.9 * capacity
        trials.append(
            Trial(
                frozen,
                stages[first].name,
                min(max(epochs, _EPOCHS[0]), _EPOCHS[1]),
                batch_size,
                rate=(3e-4 if tokens else 5e-4) / 2 ** len(trials),
                head_rate=1e-3,
                token_share=0.3 if tokens and cached else 1.0,
                cached=cached,
            )
        )
    return trials
