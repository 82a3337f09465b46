"""Further files of an annotation folder, as a program asks for them."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from cvfinetune.data import read_text
from cvfinetune.errors import UserError

_logger = logging.getLogger(__name__)
_Request = str | tuple[str, bool]


class AnnotationFiles:
    """Each loaded file is an attribute: its lines, its JSON, a folder's paths, or else None."""

    def __init__(
        self,
        *files: _Request,
        root: str | os.PathLike[str] = ".",
        load_strict: bool = False,
        **named_files: _Request,
    ) -> None:
        self.root, self.load_strict = Path(root), load_strict
        self.load_files(*files, **named_files)

    def load_files(self, *files: _Request, **named_files: _Request) -> None:
        """Each is a path below the root, or (path, optional). One without a name gets its stem."""
        for name, request in [*((None, file) for file in files), *named_files.items()]:
            file, optional = (request, False) if isinstance(request, str) else request
            path = self.root / file
            setattr(self, name or path.stem.replace(".", "_"), self._read(path, optional))

    def _read(self, path: Path, optional: bool) -> Any:
        if path.is_dir():
            return sorted(child for child in path.rglob("*") if child.is_file())
        if not path.exists():
            if not optional and self.load_strict:
                raise UserError(f"The annotation file {path} does not exist.")
            if not optional:
                _logger.warning("The annotation file %s does not exist.", path)
            return None
        if path.suffix.lower() != ".json":
            return [text for line in read_text(path).split("\n") if (text := line.strip())]
        try:
            return json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: {error.msg}.") from error
