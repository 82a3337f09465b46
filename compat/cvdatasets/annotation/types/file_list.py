"""Annotations in images.txt and the files beside it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from cvdatasets.annotation.base import Annotations
from cvdatasets.annotation.files import AnnotationFiles
from cvfinetune.data import DataConfig, DatasetEntry, read_annotations
from cvfinetune.errors import UserError


class FileListAnnotations(Annotations):
    """Reads an annotation folder, or the entry `dataset_key` of a data.yml."""

    def __init__(
        self,
        *,
        root_or_infofile: str | os.PathLike[str],
        dataset_key: str | None = None,
        parts: str | None = None,
        test_fold_id: int | None = None,
        load_strict: bool = True,
    ) -> None:
        path = Path(os.path.expanduser(root_or_infofile))
        if not path.is_file():
            entry = DatasetEntry(path)
        elif dataset_key is None:
            raise UserError(f"{path} is a file. Give the annotation folder, or a dataset_key too.")
        else:
            entry = DataConfig.read(path).dataset(dataset_key, parts or "GLOBAL")
        if test_fold_id is not None:
            entry = replace(entry, test_fold_id=test_fold_id)
        self.dataset_key = dataset_key
        super().__init__(read_annotations(replace(entry, annotation_type="FILE_LIST")), load_strict)

    @classmethod
    def new(cls, opts: Any, **kwargs: Any) -> Self:
        """From `AnnotationArgs`, or from a parser's result."""
        given = {
            "root_or_infofile": opts.data,
            "dataset_key": getattr(opts, "dataset", None),
            "parts": getattr(opts, "parts", None),
            "test_fold_id": getattr(opts, "test_fold_id", None),
            "load_strict": getattr(opts, "load_strict", False),
        }
        return cls(**given | kwargs)

    def load_files(self, file_obj: AnnotationFiles) -> AnnotationFiles:
        """The lines are for subclasses to look at. The core has read and checked these files."""
        file_obj.load_files(
            *((f"{name}.txt", True) for name in ("images", "labels", "tr_ID", "hierarchy"))
        )
        return file_obj
