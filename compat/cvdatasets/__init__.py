"""The import name of 0.12's data package, over `cvfinetune.data`."""

from cvdatasets.annotation import Annotations, FileListAnnotations
from cvdatasets.dataset import Dataset, ImageWrapperDataset

__all__ = ["Annotations", "Dataset", "FileListAnnotations", "ImageWrapperDataset"]
