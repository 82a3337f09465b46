"""Annotations under their old names."""

from cvdatasets.annotation.base import Annotations
from cvdatasets.annotation.files import AnnotationFiles
from cvdatasets.annotation.hierarchy import Hierarchy
from cvdatasets.annotation.types import AnnotationArgs, FileListAnnotations

__all__ = ["AnnotationArgs", "AnnotationFiles", "Annotations", "FileListAnnotations", "Hierarchy"]
