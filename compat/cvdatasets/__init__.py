"""The import name of 0.12's data package, over `cvfinetune.data`."""

from cvdatasets.annotation import (
    AnnotationArgs,
    AnnotationFiles,
    Annotations,
    FileListAnnotations,
    Hierarchy,
)
from cvdatasets.dataset import Dataset, ImageWrapperDataset

__all__ = [
    "AnnotationArgs",
    "AnnotationFiles",
    "Annotations",
    "Dataset",
    "FileListAnnotations",
    "Hierarchy",
    "ImageWrapperDataset",
]
