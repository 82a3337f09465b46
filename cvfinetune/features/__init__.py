"""The outputs of frozen stages, computed once for each image and kept on disk."""

from cvfinetune.features._cache import GB, LIMIT_VARIABLE, FeatureCache, content_digest
from cvfinetune.features._dataset import CachedDataset, has_tokens, thinned
from cvfinetune.features._doubts import review_labels
from cvfinetune.features._features import Features, View, entry_bytes
from cvfinetune.features._folds import dealt, near_copies, stratum_numbers
from cvfinetune.features._holdout import (
    Holdout,
    check_divisible,
    deal_folds,
    hold_out,
    usual_fraction,
)
from cvfinetune.features._known import RUNNER_UP, Known, Likeness, held_out_scores, unit
from cvfinetune.features._likeness import tiny_copies

__all__ = ["CachedDataset", "FeatureCache", "Features", "View"]
