"""The files of one run, and the lock that keeps a second run out."""

import contextlib
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

from cvfinetune._storage._atomic import PARTIAL_SUFFIX
from cvfinetune.errors import UserError

SPLIT_COLUMNS = ("path", "label", "split", "group")

_logger = logging.getLogger(__name__)
_held_locks: set[BinaryIO] = set()


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.log = self.path / "log"
        self.evaluation = self.path / "evaluation.yml"
        self.split = self.path / "split.csv"
        self.recipe = self.path / "fit.yml"
        self.trials = self.path / "fit_trials"
        self.report = self.path / "report.html"
        self.scores = [self.report, self.path / "scores.json", self.path / "predictions.csv"]
        self.meta = self.path / "meta"
        self.arguments = self.meta / "args.yml"
        self.versions = self.meta / "versions.yml"
        self.validation = self.meta / "validation.csv"
        self.photos = self.meta / "photos.yml"
        self.trained = self.meta / "trained.txt"
        self.final = self.path / "clf_final.npz"
        self.best = self.path / "clf_best.npz"
        self.exception = self.path / "clf_exception.npz"
        self.checkpoints = self.path / "checkpoints"
        self.latest = self.checkpoints / "latest_ckpt.npz"
        self.previous = self.checkpoints / "previous_ckpt.npz"
        self._lock = self.path / ".lock"

    @classmethod
    def around(cls, path: str | Path) -> Self:
        """The run that a folder, a weights file or a checkpoint belongs to."""
        path = Path(path).expanduser().absolute()
        folder = path if path.is_dir() else path.parent
        return cls(folder.parent if folder != path and folder.name == "checkpoints" else folder)

    def is_same(self, other: "RunFolder") -> bool:
        return self.path.resolve() == other.path.resolve()

    def weights_after(self, epoch: int) -> Path:
        return self.path / f"clf_epoch{epoch:03d}.npz"

    def checkpoint_after(self, epoch: int) -> Path:
        return self.checkpoints / f"epoch_{epoch}_ckpt.npz"

    def numbered_checkpoints(self) -> dict[int, Path]:
        """By epoch, oldest first."""
        names = (re.fullmatch(r"epoch_(\d+)_ckpt\.npz", p.name) for p in self.checkpoints.glob("*"))
        return dict(sorted((int(name[1]), self.checkpoints / name[0]) for name in names if name))

    def all_checkpoints(self) -> list[Path]:
        """Newest first."""
        paths = [self.latest, self.previous, *reversed(self.numbered_checkpoints().values())]
        return [path for path in paths if path.is_file()]

    def results(self) -> list[Path]:
        """The log and the weights: what a second run would destroy."""
        weights = [self.final, self.best, *self.path.glob("clf_epoch[0-9]*.npz")]
        files = [self.log, self.recipe, *weights]
        return [path for path in files if path.is_file()] + self.all_checkpoints()

    def has_record(self) -> bool:
        """Whether `train` or `fit` has begun here."""
        return os.path.isfile(self.recipe) or os.path.isfile(self.arguments)

    def refuse_foreign_split(self, *inputs: str | None) -> None:
        """Before a run writes split.csv, a name that people use too."""
        is_read = os.path.realpath(self.split) in map(os.path.realpath, filter(None, inputs))
        if is_read or (self.split.exists() and not self._has_own_split()):
            raise UserError(f"This run would replace {self.split}. Choose another folder with -o.")

    def _has_own_split(self) -> bool:
        with contextlib.suppress(OSError), self.split.open("rb") as file:
            return file.readline(100).strip() == ",".join(SPLIT_COLUMNS).encode()
        return False

    def clear(self) -> None:
        """Remove an earlier run's results. Files that users put here stay."""
        shutil.rmtree(self.trials, ignore_errors=True)
        ours = [self.split] * self._has_own_split() + self.scores * self.recipe.exists()
        for path in (*ours, self.exception, self.evaluation, *self.results()):
            path.unlink(missing_ok=True)

    def remove_partial_files(self) -> None:
        for folder in (self.path, self.meta, self.checkpoints):
            for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
                path.unlink()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and hold it. The system frees the lock when the process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = self._lock.open("ab")
        except OSError as error:
            raise UserError(
                f"Cannot write to the output folder {self.path}: {error.strerror}. Change -o."
            ) from error
        with file:
            try:
                _lock(file)
            except (BlockingIOError, PermissionError):
                raise FolderBusy(
                    f"Another run is writing to {self.path}. Choose another folder with -o, or "
                    "wait for it to end and then use --resume or --overwrite."
                ) from None
            except OSError as error:
                _logger.warning(
                    "Cannot lock %s (%s). Make sure that no other run writes there.",
                    self.path,
                    error.strerror,
                )
            _held_locks.add(file)
            try:
                yield
            finally:
                _held_locks.discard(file)


class FolderBusy(UserError):
    """A running process holds the folder."""


if sys.platform == "win32":
    import msvcrt

    def _lock(file: BinaryIO) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _drop_inherited_locks() -> None:
        # A worker that outlives a killed run must not keep its folder locked.
        while _held_locks:
            _held_locks.pop().close()

    os.register_at_fork(after_in_child=_drop_inherited_locks)
