"""From data.yml to batches: annotations, image files, augmentation and the loader."""

from cvfinetune.data._annotations import Annotations
from cvfinetune.data._augmentation import Augmentation
from cvfinetune.data._config import DataConfig, DatasetEntry
from cvfinetune.data._dataset import ImageDataset
from cvfinetune.data._images import check_images, read_image
from cvfinetune.data._loader import Loader
from cvfinetune.data._reading import read_annotations

__all__ = [
    "Annotations",
    "Augmentation",
    "DataConfig",
    "DatasetEntry",
    "ImageDataset",
    "Loader",
    "check_images",
    "read_annotations",
    "read_image",
]
