"""Annotations under their old names."""

from cvdatasets.annotation.base import Annotations
from cvdatasets.annotation.types import FileListAnnotations

__all__ = ["Annotations", "FileListAnnotations"]
