"""One class for each annotation_type."""

from cvdatasets.annotation.types.file_list import FileListAnnotations

__all__ = ["FileListAnnotations"]
