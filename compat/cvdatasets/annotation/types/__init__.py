"""One class for each annotation_type."""

from typing import NamedTuple

from cvdatasets.annotation.types.file_list import FileListAnnotations

__all__ = ["AnnotationArgs", "FileListAnnotations"]


class AnnotationArgs(NamedTuple):
    """What `FileListAnnotations.new` takes."""

    data: str
    dataset: str
    parts: str
    feature_model: str | None = None
    test_fold_id: int | None = None
