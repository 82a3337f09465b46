"""Writes after which a file is the old one or the new one, whenever the power goes."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import yaml

from cvfinetune.errors import UserError

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def replacing(
    path: Path, before_rename: Callable[[Path], None] | None = None
) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is whole and on the disk."""
    # The name is fixed, so that repeated kills leave one stray file and not one each.
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if before_rename:
            before_rename(partial)
        os.replace(partial, path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Earlier files are unharmed."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    _sync_folder(path.parent)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_yaml(path: Path, value: object) -> None:
    write_text(path, yaml.safe_dump(value, allow_unicode=True))


def _sync_folder(folder: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
