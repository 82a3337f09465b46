"""From photos to a calibrated model, in one call."""

import dataclasses
import os
import sys
import time

import chainer

from cvfinetune import kernels
from cvfinetune._ranks import launched_size, world
from cvfinetune._seeding import globals_restored
from cvfinetune._storage import RunFolder
from cvfinetune.auto._collection import Collection
from cvfinetune.auto._job import Job, gpu_precision
from cvfinetune.auto._record import find_start
from cvfinetune.auto._request import Request
from cvfinetune.auto._results import remove_trial_weights
from cvfinetune.errors import UserError
from cvfinetune.finetuner import _machine
from cvfinetune.finetuner._start import claimed_output, resume_command
from cvfinetune.inference import Predictor, load
from cvfinetune.kernels._cards import require_gpu
from cvfinetune.training.extensions._console import show

_Path = str | os.PathLike[str]


class Stopped(SystemExit):
    """A signal came outside training, where all that a resumed run needs is on the disk."""


def fit(
    photos: _Path,
    output: _Path | None = None,
    *,
    test: _Path | None = None,
    group: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    skip_bad_images: bool = False,
    val_fraction: float | None = None,
    minutes: float | None = None,
    model_type: str | None = None,
    weights: _Path | None = None,
    input_size: int | str | None = None,
    framing: str | None = None,
    only_head: bool = False,
    seed: int | None = None,
    gpu: int = -1,
    precision: str | None = None,
    deterministic: bool = False,
    no_graph: bool = False,
    overwrite: bool = False,
    resume: bool | _Path = False,
    no_progress: bool = False,
) -> Predictor:
    """Train a classifier on class folders, on train/ and val/ folders, or on a CSV.

    Each keyword is the flag of `cvfinetune fit` that has its name. The run goes into `output`,
    by default .out, and the result is what `cvfinetune.load(output)` would return.
    """
    given = locals()
    asked = {field.name: given[field.name] for field in dataclasses.fields(Request)}
    asked |= {name: asked[name] or None for name in ("skip_bad_images", "only_head")}
    machine = ("output", "gpu", "deterministic", "no_graph", "overwrite", "resume", "no_progress")
    folder = run(Request(**asked), {name: given[name] for name in machine}, time.monotonic())
    return load(folder.path, gpu=gpu)


def run(request: Request, machine: dict[str, object], started: float) -> RunFolder:
    """`machine` has the options that do not bear on the result. The budget runs from `started`."""
    if launched_size() > 1:
        raise UserError("fit runs in one process. Start it without mpiexec, or use train.")
    options, start, record = find_start(request.options(**machine))
    folder = RunFolder(options.output)
    if record and folder.final.exists():
        request = request.continuing(record.request)
        if request.test != record.request["test"]:
            raise UserError(f"The run in {folder.path} is finished. Score it with evaluate.")
        record.check("photos", Collection(request).fingerprint())
        remove_trial_weights(folder)
        show(f"The run in {folder.path} is finished.")
        return folder
    if record:
        request = request.continuing(record.request)
        options = request.options(**machine | {"output": options.output})
    precisions = []
    if (gpu := options.gpu[0]) >= 0:
        require_gpu(gpu)
        precisions = [gpu_precision(request, record, gpu), "fp32"]  # the second is for the scores
    device = _machine.select_device(options, world(), *precisions)
    with chainer.using_device(device), globals_restored():
        job = Job(request, options, device, record)
        with kernels.using_precision(job.precision, device.xp, deterministic=options.deterministic):
            show(f"Back end: {kernels.describe_backend(device.xp)}")
            record = job.checked(record) if record else job.new_record(started)
            with claimed_output(options, start) as folder:
                output = type(options.output)(folder.path)
                command = resume_command(dataclasses.replace(options, output=output), 1)
                try:
                    record.write(folder.recipe)
                    job.carry_out(record, folder, command)
                except Stopped:
                    print(f"\nStopped. To resume:\n  {command} auto", file=sys.stderr)
                    raise
    show(f"The model is in {folder.path}, and its report is {folder.report}")
    return folder
