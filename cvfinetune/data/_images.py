"""Decoding image files, and finding the bad ones before training starts."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from PIL import Image, UnidentifiedImageError

from cvfinetune import kernels
from cvfinetune.data._annotations import Annotations, check_splits
from cvfinetune.errors import UserError, first_few
from cvfinetune.preprocessing import as_rgb

logger = logging.getLogger(__name__)

_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_FILES_PER_TASK, _MOST_THREADS = 64, 8


class _BadImage(UserError):
    def __init__(self, path: object, reason: str) -> None:
        super().__init__(path, reason)  # as `args`, they survive the way out of a worker

    def __str__(self) -> str:
        return "Cannot read the image {}: {}.".format(*self.args)


def read_image(path: str | os.PathLike[str], min_side: int | None = None) -> Image.Image:
    """The file's first frame, upright and in 8-bit RGB, with white where it is transparent.

    With `min_side`, a JPEG is decoded at the smallest of 1/8, 1/4, 1/2 and its full size that
    leaves both sides at least that long.
    """
    with _opened(path) as image:
        if min_side:
            image.draft(None, (min_side, min_side))
        return as_rgb(image)


@contextmanager
def decoding_threads() -> Iterator[ThreadPoolExecutor]:
    """Threads hide a network file system's latency, and Pillow decodes without the GIL."""
    threads = ThreadPoolExecutor(min(kernels.available_threads(), _MOST_THREADS))
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


def check_images(annotations: Annotations, *, skip_bad: bool = False) -> Annotations:
    """Refuse missing, truncated and oversized images, and files that are none.

    A JPEG or PNG with a sound header and end is not decoded. With `skip_bad` every file is,
    and the annotations come back without the bad ones.
    """
    uuids = annotations.uuids
    if not (bad := skipped_images([annotations.image_path(uuid) for uuid in uuids], skip_bad)):
        return annotations
    kept = annotations.without(uuids[n] for n in bad)
    check_splits(kept, f"Without its bad images, {annotations.image_folder}")
    return kept


def skipped_images(paths: Sequence[os.PathLike[str]], skip_bad: bool) -> set[int]:
    """The places of the bad files in `paths`. Without `skip_bad`, any is an error."""

    def problems_from(start: int) -> dict[int, str]:
        problems = {}
        for n, path in enumerate(paths[start : start + _FILES_PER_TASK], start):
            try:
                if skip_bad or not _looks_whole(path):
                    read_image(path, min_side=1)
            except _BadImage as error:
                problems[n] = "{} ({})".format(*error.args)
        return problems

    with decoding_threads() as threads:
        found = threads.map(problems_from, range(0, len(paths), _FILES_PER_TASK))
        bad = {n: problem for problems in found for n, problem in problems.items()}
    if not bad:
        return set()

    count = f"{len(bad):,} of {len(paths):,} images"
    if not skip_bad or len(bad) == len(paths):
        advice = "" if len(bad) == len(paths) else " Replace them, or pass --skip_bad_images."
        raise UserError(f"Cannot read {count}: {first_few(bad.values(), 3)}.{advice}")
    logger.warning("Skipping %s:\n  %s", count, "\n  ".join(bad.values()))
    return set(bad)


def _looks_whole(path: os.PathLike[str]) -> bool:
    with _opened(path) as image, open(path, "rb") as file:
        if image.format == "WEBP":  # opening has compared its length with its header's
            return True
        if (marker := _END_MARKERS.get(image.format or "")) is None:
            return False
        file.seek(-len(marker), os.SEEK_END)
        return file.read() == marker


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except FileNotFoundError as error:
        raise _BadImage(path, "no such file") from error
    except UnidentifiedImageError as error:
        raise _BadImage(path, "not an image in a format that Pillow reads") from error
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise _BadImage(path, f"larger than the limit of {limit:,} pixels") from error
    except MemoryError:
        raise  # not the file's fault, so it must not get the file skipped
    except Exception as error:  # Pillow's decoders raise many kinds on damaged data
        reason = getattr(error, "strerror", None) or f"damaged: {error}"
        raise _BadImage(path, reason) from error
