"""Where a run writes, and whether it starts afresh or from a checkpoint."""

import contextlib
import itertools
import logging
import secrets
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cvfinetune._storage import Archive, FolderBusy, RunFolder, read_checkpoint
from cvfinetune.errors import UserError
from cvfinetune.finetuner._saved_options import reconcile
from cvfinetune.options import Options
from cvfinetune.options._values import DefaultOutput

_logger = logging.getLogger(__name__)


@dataclass
class Start:
    settled: dict[str, Any]
    """The options that were open: the seed, the output folder, those taken from the checkpoint."""
    checkpoint: Archive | None = None
    source: Path | None = None
    in_place: bool = False
    """Whether the output folder holds this same run, or may hold its beginnings."""
    finished: bool = False


def plan_start(options: Options) -> Start:
    """Decide, and write nothing."""
    folder = RunFolder(options.output)
    start = Start({})
    if options.resume == "auto" and not folder.all_checkpoints():
        if folder.final.exists():
            raise UserError(
                f"{folder.final} has no checkpoint, so --resume auto would replace it. Choose "
                "another folder with -o, or use --overwrite without --resume."
            )
        start.in_place = True
    elif options.resume is not None:
        start.source = folder.path if options.resume in ("", "auto") else Path(options.resume)
        if start.source == folder.path and not folder.path.exists():
            raise UserError(f"There is no checkpoint to resume: {folder.latest} does not exist.")
        start.checkpoint = read_checkpoint(start.source)
        start.settled = reconcile(options, start.checkpoint, start.source)
        start.in_place = RunFolder.around(start.source).is_same(folder)
        from_latest = start.source.is_dir() or start.source.name == folder.latest.name
        start.finished = start.in_place and from_latest and _is_finished(options, start, folder)

    if not start.in_place:
        start.settled["output"] = next(_free_outputs(options))
    if options.seed is None:
        start.settled.setdefault("seed", secrets.randbelow(2**31))
    return start


@contextlib.contextmanager
def claimed_output(options: Options, start: Start) -> Iterator[RunFolder]:
    """Lock the output folder for the block, and remove a run that is to be replaced."""
    with contextlib.ExitStack() as stack:
        for output in [options.output] if start.in_place else _free_outputs(options):
            folder = RunFolder(output)
            try:
                stack.enter_context(folder.locked())
                break
            except FolderBusy:
                if options.only_eval:  # it only adds evaluation.yml, and may do so beside a run
                    yield folder
                    return
                if start.in_place or not _gives_way(options):
                    raise
        folder.remove_partial_files()
        if not (options.only_eval or start.in_place):
            folder.clear()
        yield folder


def _gives_way(options: Options) -> bool:
    return isinstance(options.output, DefaultOutput) and not options.overwrite


def _free_outputs(options: Options) -> Iterator[str]:
    if _gives_way(options):
        for name in itertools.chain([".out"], (f".out-{n}" for n in itertools.count(2))):
            if not RunFolder(name).results():
                yield DefaultOutput(name)
    folder = RunFolder(options.output)
    if folder.results() and not options.only_eval:
        if not options.overwrite:
            raise UserError(
                f"{folder.path} already holds a run. Use --resume to go on with it, --overwrite "
                "to replace it, or another folder with -o."
            )
        for source in filter(None, [options.load, options.weights, *options.part_paths.values()]):
            if RunFolder.around(source).is_same(folder):
                raise UserError(
                    f"--overwrite would delete {source}, which this run starts from. "
                    "Choose another folder with -o."
                )
    yield options.output


def _is_finished(options: Options, start: Start, folder: RunFolder) -> bool:
    assert start.checkpoint
    try:
        final = Archive.read(folder.final, wanted=lambda key: False).meta
    except UserError:
        return False
    epochs = Options(**(vars(options) | start.settled)).total_epochs
    is_current = final.get("iteration", -1) >= start.checkpoint.meta["iteration"]
    return is_current and (final["stopped_early"] or final["epoch"] >= epochs)


def resume_command(options: Options, n_ranks: int) -> str:
    """This process's command line, changed to go on from the output folder."""
    launcher = ["mpiexec", "-n", str(n_ranks)] if n_ranks > 1 else []
    words = [sys.executable, *sys.orig_argv[1:]]
    for flag, value in (("--overwrite", None), ("--resume", options.resume)):
        while flag in words:
            at = words.index(flag)
            del words[at : at + (2 if words[at + 1 : at + 2] == [value] else 1)]
    if isinstance(options.output, DefaultOutput):
        words += ["-o", options.output]
    return shlex.join([*launcher, *words, "--resume"])
