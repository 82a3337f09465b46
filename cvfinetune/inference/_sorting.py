"""Photos copied into a folder for each class, where a person corrects them by moving files.

A photo is sorted once, which is told by its content. Nothing in the folder is moved, replaced or
removed afterwards, so whatever a person has done there stays.
"""

import contextlib
import json
import os
import re
import shutil
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cvfinetune._storage import Outputs, marked, replacing, write_text
from cvfinetune.data import (
    CLASS_NAMES,
    GALLERY,
    UNKNOWN,
    UNSURE,
    class_names_in,
    decoding_threads,
    images_below,
    is_hidden,
    is_image,
)
from cvfinetune.errors import UserError, counted
from cvfinetune.features import content_digest

GALLERY_PAGE = marked(b'content="cvfinetune gallery"')

_RECORD = ".cvfinetune-sorted"
_LONGEST_NAME = 200  # bytes
_FORBIDDEN = r'[\0-\x1f\x7f/\\:*?"<>|\ud800-\udfff]|^[. ]|[. ]$'
_OF_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


class Sorted(NamedTuple):
    """A photo in the folder. `place` is its folder there, and `said` the model's words."""

    path: Path
    place: str
    said: str
    sureness: float
    is_moved: bool


class Sorter:
    """Checks the folder, and writes nothing before `add`.

    Attributes:
        photos: Those that were given, less any that an earlier sorting has put into the folder.
        fresh: Those of them that were never sorted into it.
        n_before: The number of the others.
        counts: The photos that `add` has put into each folder.
    """

    def __init__(
        self, folder: str | os.PathLike[str], names: Sequence[str], photos: list[str], link: bool
    ) -> None:
        self.folder, self._link = Path(folder).expanduser(), link
        self.gallery, self.counts = self.folder / GALLERY, Counter[str]()
        Outputs({self.folder / _RECORD: lambda _: True}, remedy="--sort_into").check()
        self._renamed = class_names_in(self.folder)
        self._places = _folder_names(names, self._renamed)
        root = self.folder.resolve()
        for place in (UNSURE, UNKNOWN, *self._places.values()):
            path = self.folder / place
            if os.path.lexists(path) and not (path.is_dir() and root in path.resolve().parents):
                raise UserError(f"Cannot sort into {path}: it is a file, or leads elsewhere.")
        is_ours = (self.folder / _RECORD).exists()
        self.photos = [p for p in photos if not Path(p).parent.resolve().is_relative_to(root)]
        if len(self.photos) < len(photos) and not (self.photos and is_ours):
            raise UserError(
                f"{self.folder} holds the photos that are to be sorted. Choose another folder "
                "with --sort_into."
            )
        present = self._present()
        self._taken = {_folded(path.name) for paths in present.values() for path in paths}
        self._record = self._read_record() if present else {}  # an emptied folder starts afresh
        earlier = {*present, *self._record}
        with decoding_threads() as threads:
            self._digests = dict(zip(self.photos, threads.map(_digest, self.photos), strict=True))
        self.fresh = {path for path, digest in self._digests.items() if digest not in earlier}
        self.n_before, self._n_added = len(self._digests) - len(self.fresh), 0

    def check(self, overwrite: bool, inputs: list[Any]) -> None:
        Outputs({self.gallery: GALLERY_PAGE}, overwrite, "--sort_into").check(inputs)

    def add(self, prediction: Any) -> None:
        """Copy or link its photo, if that is among the `fresh`."""
        if prediction.path not in self.fresh:
            return
        self.fresh.remove(prediction.path)
        names = prediction.folders() if prediction.status == "sure" else []
        places = [self._places[name] for name in names]
        renamed = {place: name for place, name in zip(places, names, strict=True) if place != name}
        if renamed.keys() - self._renamed.keys():
            self._renamed |= renamed
            write_text(self.folder / CLASS_NAMES, json.dumps(self._renamed, indent=1))
        places = places or [UNKNOWN if prediction.unknown else UNSURE]
        source = Path(prediction.path)
        name = self._free_name(source, places)
        for place in places:
            self._put(source, self.folder / place / name)
        self.counts.update(places)
        self._n_added += 1
        said = ", ".join(prediction.words()[: max(len(names), 1)])
        entry = [self._digests[prediction.path], places, said, prediction.sureness]
        with (self.folder / _RECORD).open("a" if self._record else "w", encoding="ascii") as file:
            file.write("\n" + json.dumps(entry))  # so that a torn line spoils no other
        self._record[self._digests[prediction.path]] = entry[1:]

    def summary(self) -> str:
        """What `add` has done, with the folders that are set apart last."""
        places = sorted(self.counts, key=lambda place: (place in (UNSURE, UNKNOWN), place))
        title = f"Sorted {counted(self._n_added, 'photos')} into {self.folder}"
        if self.n_before:
            title += f", and left {self.n_before:,} that had been sorted before"
        lines = [f"{self.counts[place]:7,}  {place}" for place in places]
        return "\n".join([title + (":" if lines else "."), *lines])

    def contents(self) -> list[Sorted]:
        """The sorted photos that are still there, the least sure first and moved ones last."""
        found = []
        for digest, paths in self._present().items():
            for path in paths if digest in self._record else ():
                places, said, sureness = self._record[digest]
                place = path.relative_to(self.folder).parts[0]
                found.append(Sorted(path, place, said, sureness, place not in places))
        return sorted(found, key=lambda photo: (photo.is_moved, photo.sureness, photo.path))

    def _put(self, source: Path, target: Path) -> None:
        try:
            if self._link:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.symlink_to(source.resolve())
                return
            with source.open("rb") as original, replacing(target) as copy:
                shutil.copyfileobj(original, copy)
        except OSError as error:
            advice = " Without --link the photos are copied." * self._link
            raise UserError(f"Cannot write {target}: {error.strerror}.{advice}") from error
        with contextlib.suppress(OSError):
            os.utime(target, ns=(source.stat().st_atime_ns, source.stat().st_mtime_ns))

    def _free_name(self, source: Path, places: list[str]) -> str:
        """One that is nowhere in the folder, so that moving a photo never replaces another."""
        stem, suffix = (source.stem, source.suffix) if is_image(source.name) else (source.name, "")
        stem, suffix = _shortened(stem.lstrip(".")) or "photo", suffix or ".jpg"
        name, number = stem + suffix, 1
        while _folded(name) in self._taken or any(
            os.path.lexists(self.folder / place / name) for place in places
        ):
            name = f"{stem}-{(number := number + 1)}{suffix}"
        self._taken.add(_folded(name))
        return name

    def _present(self) -> dict[str, list[Path]]:
        paths = images_below(self.folder) if self.folder.is_dir() else []
        found = defaultdict(list)
        with decoding_threads() as threads:
            for path, digest in zip(paths, threads.map(_digest, paths), strict=True):
                found[digest or str(path)].append(path)
        return found

    def _read_record(self) -> dict[str | None, Any]:
        path, record = self.folder / _RECORD, {}
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            with contextlib.suppress(ValueError, TypeError):
                digest, places, said, sureness = json.loads(line)
                record[digest] = [list(places), str(said), float(sureness)]
        return record


def _folder_names(names: Sequence[str], renamed: dict[str, str]) -> dict[str, str]:
    """For each class a folder of its own, with a name that every file system takes."""
    places = {name: place for place, name in renamed.items() if _escaped(place) == place}
    taken = {_folded(place) for place in (UNSURE, UNKNOWN, GALLERY, *renamed)}
    for name in sorted(set(names) - places.keys(), key=lambda name: (_escaped(name) != name, name)):
        place = start = _escaped(name)
        for number in range(2, len(names) + len(taken) + 2):
            if _folded(place) not in taken:
                break
            place = f"{start}-{number}"
        taken.add(_folded(place))
        places[name] = place
    return places


def _escaped(name: str) -> str:
    safe = re.sub(_FORBIDDEN, "_", _shortened(name))
    return f"_{safe}" if not safe or is_hidden(safe) or _OF_WINDOWS.fullmatch(safe) else safe


def _shortened(name: str) -> str:
    while len(name.encode(errors="replace")) > _LONGEST_NAME:
        name = name[: min(len(name) - 1, _LONGEST_NAME)]
    return name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _digest(path: str | Path) -> str | None:
    with contextlib.suppress(UserError):
        return content_digest(path)[:32]
    return None
