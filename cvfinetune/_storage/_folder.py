"""The files of one run, and the lock that keeps a second run out."""

import contextlib
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

from cvfinetune._storage._atomic import PARTIAL_SUFFIX
from cvfinetune._storage._outputs import LEDGER, Kind, is_of, marked, unedited
from cvfinetune._text import read_text, read_yaml
from cvfinetune.errors import UserError

SPLIT_COLUMNS = ("path", "label", "split", "group")
REPORT = marked(b'content="cvfinetune report"', b"#scores b { display: block; font-size: 26px; }")

_PLOT_MARK = b"Software\0cvfinetune"
_PLOT, _PLOTS = marked(_PLOT_MARK), ("accuracy", "loss", "lr")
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
        self.messages = self.path / "messages.txt"  # only a trial has it
        self.report = self.path / "report.html"
        self.scores = self.path / "scores.json"
        self.predictions = self.path / "predictions.csv"
        self.meta = self.path / "meta"
        self.arguments = self.meta / "args.yml"
        self.versions = self.meta / "versions.yml"
        self.validation = self.meta / "validation.csv"
        self.held_out = self.meta / "held_out.json"
        self.photos = self.meta / "photos.yml"
        self.trained = self.meta / "trained.txt"
        self.out_of_fold = self.meta / "out_of_fold.npz"
        self.final = self.path / "clf_final.npz"
        self.best = self.path / "clf_best.npz"
        self.exception = self.path / "clf_exception.npz"
        self.checkpoints = self.path / "checkpoints"
        self.latest = self.checkpoints / "latest_ckpt.npz"
        self.previous = self.checkpoints / "previous_ckpt.npz"
        self._replaced = self.path / ".replaced"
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
        return os.path.isfile(self.recipe) or is_of(_is_arguments, self.arguments)

    def files(self) -> list[Path]:
        """All that a run has written here, and nothing that users have put beside it."""
        kinds = self.kinds_of_training()
        if self.has_record():
            kinds |= {self.split: marked(",".join(SPLIT_COLUMNS).encode())}
            kinds |= dict.fromkeys([self.held_out, self.out_of_fold, *self.events()], _any)
            kinds |= dict.fromkeys(self.path.glob("*.png"), _PLOT) | self._kinds_of_plots(_PLOTS)
        if self.recipe.exists():
            kinds |= self.kinds_of_scores()
        trials = [path for trial in self.trials.glob("*") for path in RunFolder(trial).files()]
        beside = ".lock", LEDGER, self.messages.name
        trials += [path for name in beside for path in self.trials.glob(f"*/**/{name}")]
        ours = [path for path, kind in kinds.items() if is_of(kind, path)]
        return list(dict.fromkeys([*trials, *ours, *self.results()]))

    def kinds_of_training(self, plots: Iterable[str] = _PLOTS) -> dict[Path, Kind]:
        """For the guard: what every run writes. `results` has the weights."""
        of_record = [self.versions, self.validation, self.photos, self.trained]
        return {
            self.log: _is_log,
            self.evaluation: _is_evaluation,
            self.arguments: _is_arguments,
            self.exception: marked(b"PK\3\4"),
            **dict.fromkeys(of_record, lambda _: self.has_record()),
            **self._kinds_of_plots(plots),
        }

    def kinds_of_scores(self) -> dict[Path, Kind]:
        return {self.report: REPORT, self.scores: _is_scores, self.predictions: unedited("path,")}

    def kind_of_split(self) -> dict[Path, Kind]:
        return {self.split: unedited(",".join(SPLIT_COLUMNS))}

    def events(self) -> list[Path]:
        return list(self.path.glob("tensorboard/events.out.tfevents.*"))

    def _kinds_of_plots(self, names: Iterable[str]) -> dict[Path, Kind]:
        paths = (self.path / f"{name}.png" for name in names)
        return dict.fromkeys(paths, lambda path: self.has_record() or _PLOT(path))

    def set_aside(self, paths: Iterable[Path]) -> "RunFolder":
        """Move files into a folder of their own, where they stay until `drop_replaced`."""
        aside = RunFolder(self._replaced / str(len(self.replaced()) + 1))
        _move(paths, self.path, aside.path)
        return aside

    def put_back(self, aside: "RunFolder") -> None:
        """Remove what a failed run has begun, and restore what it was to replace."""
        for path in self.files():
            path.unlink()
        _move([p for p in aside.path.rglob("*") if not p.is_dir()], aside.path, self.path)
        shutil.rmtree(aside.path if len(self.replaced()) > 1 else self._replaced)

    def replaced(self) -> list["RunFolder"]:
        """The runs that are set aside, the newest first."""
        numbers = (int(p.name) for p in self._replaced.glob("*") if p.name.isdecimal())
        return [RunFolder(self._replaced / str(n)) for n in sorted(numbers, reverse=True)]

    def drop_replaced(self) -> None:
        for aside in self.replaced():
            shutil.rmtree(aside.path)
        folders = sorted(self.trials.glob("**/"), reverse=True)
        for folder in (self._replaced, *folders):
            with contextlib.suppress(OSError):
                folder.rmdir()  # if it is empty

    def remove_partial_files(self) -> None:
        """Those that a killed run has left. The small ones give way to the next write anyway."""
        for pattern in (".clf_*.npz", "checkpoints/.*_ckpt.npz"):
            for path in self.path.glob(pattern + PARTIAL_SUFFIX):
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


def is_plot(path: Path) -> bool:
    """Whether it is no photo. Release 1.0 left Matplotlib's mark on its plots."""
    return path.suffix == ".png" and is_of(marked(_PLOT_MARK, b"Software\0Matplotlib"), path)


def _any(path: Path) -> bool:
    return True


def _is_log(path: Path) -> bool:
    rows = json.loads(read_text(path))
    return isinstance(rows, list) and all(isinstance(r, dict) and "iteration" in r for r in rows)


def _is_evaluation(path: Path) -> bool:
    scores = read_yaml(path)
    is_numeric = isinstance(scores, dict) and all(isinstance(v, float) for v in scores.values())
    return is_numeric and (not scores or any("main/" in str(key) for key in scores))


def _is_arguments(path: Path) -> bool:
    return b"\nmodel_type: " in b"\n" + path.read_bytes()


def _is_scores(path: Path) -> bool:
    scores = json.loads(read_text(path))
    return isinstance(scores, dict) and {"photos", "unknown", "unreadable"} <= scores.keys()


def _move(paths: Iterable[Path], source: Path, target: Path) -> None:
    for path in paths:
        (moved := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, moved)  # checkpoints/ may be a link to another disk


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
