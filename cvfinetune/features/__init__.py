"""The outputs of frozen stages, computed once for each image and kept on disk."""

from cvfinetune.features._cache import FeatureCache
from cvfinetune.features._dataset import CachedDataset
from cvfinetune.features._features import Features, View

__all__ = ["CachedDataset", "FeatureCache", "Features", "View"]
