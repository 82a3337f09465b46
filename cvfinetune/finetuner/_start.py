"""Whether a run starts afresh or from a checkpoint."""

import logging
import secrets
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cvfinetune._console import command_line
from cvfinetune._storage import Archive, RunFolder, read_checkpoint
from cvfinetune.errors import UserError
from cvfinetune.finetuner._output import free_outputs
from cvfinetune.options import GIVEN_DEFAULTS, Options, compare, without_own
from cvfinetune.runs import Run

_logger = logging.getLogger(__name__)
_BUILT_IN = ("model_type", "optimizer", "lora", "lora_targets")  # the saved arrays fit no other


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
        start.in_place = _began_here(options, folder)
    elif options.resume is not None:
        start.source = folder.path if options.resume in ("", "auto") else Path(options.resume)
        if start.source == folder.path and not folder.path.exists():
            raise UserError(f"There is no checkpoint to resume: {folder.latest} does not exist.")
        start.checkpoint = read_checkpoint(start.source)
        start.settled = _reconcile(options, start.checkpoint, start.source)
        start.in_place = RunFolder.around(start.source).is_same(folder)
        from_latest = start.source.is_dir() or start.source.name == folder.latest.name
        start.finished = start.in_place and from_latest and _is_finished(options, start, folder)

    if not start.in_place:
        start.settled["output"] = next(free_outputs(options))
    if options.seed is None:
        start.settled.setdefault("seed", secrets.randbelow(2**31))
    return start


def _reconcile(options: Options, checkpoint: Archive, source: Path) -> dict[str, Any]:
    """The options to take from the checkpoint. A difference needs --resume_options."""
    if not checkpoint.meta["run"]:
        raise UserError(
            f"{source} is from a plain Chainer trainer. Resume it there, with "
            "cvfinetune.training.resume, or start from its weights with --load."
        )
    saved = without_own(checkpoint.meta["run"]["options"])
    # A run keeps its arithmetic. Release 1.0 noted none, and its bf16 rounded less.
    if saved.get("precision") == "bf16" and "precision" not in checkpoint.meta:
        saved = saved | {"precision": "bf16_linear"}
    is_released = (options.precision, saved.get("precision")) == ("bf16", "bf16_linear")
    kept: dict[str, Any] = {"precision": "bf16_linear"} if is_released else {}
    taken, differing, lines = compare(replace(options, **kept), saved)
    taken |= kept
    if differing:
        if options.resume_options is None:
            raise UserError(
                f"The options differ from those saved in {source}:{lines}\n"
                "Say which side wins, with --resume_options saved or --resume_options given."
            )
        if options.resume_options == "given" and (fixed := differing.keys() & _BUILT_IN):
            raise UserError(f"--{min(fixed)} cannot change in a run. Start a new one with --load.")
        _logger.warning("The %s options win:%s", options.resume_options, lines)
        if options.resume_options == "given":
            return taken
    return taken | differing | {GIVEN_DEFAULTS: saved.get(GIVEN_DEFAULTS, [])}


def check_same_data(options: Options, checkpoint: Archive, data: dict[str, Any]) -> None:
    saved = checkpoint.meta["run"]["data"]
    if all(value in (data[key], "") for key, value in saved.items()):  # one may be unrecorded
        return
    then, now = (
        f"{d['train']:,} + {d['val']:,} images ({d['fingerprint']})" for d in (saved, data)
    )
    difference = f"The data's files, labels or split have changed: saved {then}, now {now}."
    if options.resume_options != "given":
        raise UserError(f"{difference} To go on with this data, use --resume_options given.")
    _logger.warning(difference)


def _began_here(options: Options, folder: RunFolder) -> bool:
    """Whether the folder's files, if any, are from this command, killed before a checkpoint."""
    if not folder.has_record() or folder.recipe.exists():
        return False
    differing = compare(options, without_own(Run(folder.path).options)).differing
    return not differing or options.resume_options == "given"


def _is_finished(options: Options, start: Start, folder: RunFolder) -> bool:
    assert start.checkpoint
    try:
        final = Archive.read(folder.final, wanted=lambda key: False).meta
    except UserError:
        return False
    epochs = replace(options, **start.settled).total_epochs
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
    if not options.given("output"):
        words += ["-o", options.output]
    return command_line(*launcher, *words, "--resume")
