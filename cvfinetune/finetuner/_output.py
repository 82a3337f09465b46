"""A run's output folder: which one, whether it may be written, and when an earlier run goes."""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from cvfinetune._storage import FolderBusy, Kind, Outputs, RunFolder
from cvfinetune.errors import UserError
from cvfinetune.options import DefaultOutput, Options

_logger = logging.getLogger(__name__)
Written = Callable[[RunFolder], dict[Path, Kind]]
Inputs = Callable[[], Iterable[str | os.PathLike[str] | None]]


def free_outputs(options: Options, written: Written = RunFolder.kinds_of_training) -> Iterator[str]:
    """The folders that a new run may take, in their order."""
    if _gives_way(options):
        for name in itertools.chain([".out"], (f".out-{n}" for n in itertools.count(2))):
            folder = RunFolder(name)
            if not (folder.results() or Outputs(written(folder)).strangers()):
                yield DefaultOutput(name)
    folder = RunFolder(options.output)
    if not options.only_eval:
        if not any(path.suffix == ".npz" for path in folder.results()):  # or the next says more
            Outputs(written(folder), options.overwrite, "-o").check()
        if folder.results() and not options.overwrite:
            resume = "Use --resume to go on with it, " * (options.resume is None) or "Use "
            raise UserError(
                f"{folder.path} already holds a run. {resume}--overwrite to replace it, or "
                "another folder with -o."
            )
        for source in filter(None, [options.load, options.weights, *options.part_paths.values()]):
            if folder.results() and RunFolder.around(source).is_same(folder):
                raise UserError(
                    f"--overwrite would delete {source}, which this run starts from. "
                    "Choose another folder with -o."
                )
    yield options.output


def check_output(options: Options, written: Written, inputs: Inputs, in_place: bool) -> Outputs:
    """Refuse to replace what is not ours. Returns all that the run would replace or remove."""
    folder = RunFolder(options.output)
    kinds = written(folder)
    if in_place:  # these are the run's, also if they are damaged, or were given as --config
        kinds = {p: k for p, k in kinds.items() if p != folder.log and p.parent != folder.meta}
    elif not options.only_eval:
        kinds = dict.fromkeys(folder.files(), lambda _: True) | kinds
    if folder.split in kinds and folder.results():  # --overwrite is for the run, which lacks it
        Outputs({folder.split: lambda path: path in folder.files()}, remedy="-o").check()
    (outputs := Outputs(kinds, options.overwrite, "-o")).check(inputs())
    return outputs


@contextlib.contextmanager
def claimed_output(
    options: Options, written: Written, inputs: Inputs, in_place: bool
) -> Iterator[RunFolder]:
    """Lock the output folder for the block. A run that it replaces goes if the block ends well."""
    with contextlib.ExitStack() as stack:
        for output in [options.output] if in_place else free_outputs(options, written):
            folder = RunFolder(output)
            outputs = check_output(replace(options, output=output), written, inputs, in_place)
            try:
                stack.enter_context(folder.locked())
                folder.remove_partial_files()
                break
            except FolderBusy:
                if options.only_eval:  # it only adds evaluation.yml, and may do so beside a run
                    break
                if in_place or not _gives_way(options):
                    raise
        if not (options.only_eval or in_place):
            stack.enter_context(_replacing(folder, outputs))
        yield folder
        if not options.only_eval:
            folder.drop_replaced()


@contextlib.contextmanager
def _replacing(folder: RunFolder, outputs: Outputs) -> Iterator[None]:
    old = [path for path in outputs.kinds if path.is_file()]
    if not (folder.results() or outputs.strangers()):  # the beginnings of a run that failed
        for path in old:
            path.unlink()
        yield
        return
    aside = folder.set_aside(old)
    try:
        yield
    except BaseException as error:
        weights = [p for p in folder.files() if p.suffix == ".npz" and p != folder.exception]
        can_resume = isinstance(error, SystemExit) and folder.recipe.exists()
        if weights or can_resume:
            _logger.warning("The earlier run stays in %s until this one finishes.", aside.path)
        else:
            folder.put_back(aside)
            _logger.warning("The earlier run in %s is as it was.", folder.path)
        raise


def _gives_way(options: Options) -> bool:
    return not (options.given("output") or options.overwrite or options.resume == "auto")
