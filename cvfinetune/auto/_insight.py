"""What `fit` finds out beside the model: doubtful labels, and what known photos are like."""

import logging

import numpy as np

from cvfinetune.auto._collection import Collection
from cvfinetune.errors import first_few
from cvfinetune.features import Known, held_out_scores, near_copies, review_labels, stratum_numbers
from cvfinetune.models import Model

_logger = logging.getLogger(__name__)


class Insight:
    """`features` are those of all `photos.photos`, from a backbone that has not learnt from them.

    Attributes:
        groups: For each photo a number, which its near-copies share.
        review: Of the labels, for the report.
    """

    def __init__(self, model: Model, photos: Collection, features: np.ndarray) -> None:
        self._photos = photos
        self.groups = near_copies(photos.photos, features, photos.task)
        self.review = review_labels(model, photos.photos, photos.targets, features, self.groups)
        if conflicts := self.review.conflicts:
            cases = (" = ".join(f"{path} ({label})" for path, label in each) for each in conflicts)
            _logger.warning(
                "Photos that are there under two labels: %d. Keep the right one of each: %s.",
                *(len(conflicts), first_few(cases, 3)),
            )

    def known(
        self, model: Model, features: np.ndarray, is_learnt: np.ndarray, is_unseen: np.ndarray
    ) -> Known:
        """What is stored with the weights, from the final model's `features` of all photos.

        Args:
            is_learnt: The photos that the model is to know, which are those that its head has seen.
            is_unseen: Those that no trained block has seen. They set the threshold.
        """
        photos = self._photos
        rows = stratum_numbers(photos.photos, photos.targets, photos.task)
        how = {"weights": model.feature_weights, "are_classes": photos.targets.ndim == 1}
        if photos.given_val:  # a user's own are what new photos will be like
            is_unseen = np.array(photos.given_val)
        scores = held_out_scores(features, rows, self.groups, is_learnt, is_unseen, **how)
        return Known.of(features[is_learnt], rows[is_learnt], **how).with_scores(scores)
