"""Annotations in images.txt and the files beside it."""

import os
from dataclasses import replace
from pathlib import Path

from cvdatasets.annotation.base import Annotations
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
        self.root, self.dataset_key = entry.root, dataset_key
        super().__init__(read_annotations(replace(entry, annotation_type="FILE_LIST")))
