"""Checks a GPU, times training on it beside PyTorch, and writes one file that you can send us.

It needs cvfinetune, CuPy and PyTorch, and no network or data. Each figure comes from a process of
its own. The most telling come first, and what finds no time is left out.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from _gpu_timing import CLASSES
from _peers import processor
from PIL import Image

from cvfinetune.finetuner._feeding import most_workers
from cvfinetune.kernels import Card, available_cores, require_gpu

OURS, NO_GRAPH, EAGER, COMPILED = CONTESTANTS = "ours", "--no_graph", "PyTorch", "torch.compile"
TRAIN_PHOTOS, VAL_PHOTOS, EPOCHS = 5994, 1000, 3  # CUB-200-2011 has as many to train on
TITLE = "# cvfinetune GPU report"
FEWEST_SECONDS = 10


class Work(NamedTuple):
    whole: bool
    model: str
    precision: str
    batch: int

    def __str__(self):
        return f"{self.model}, {self.precision}, batch {self.batch}"


MIXED, DEFAULT = Work(False, "ResNet-50", "mixed", 64), Work(False, "ResNet-50", "fp32", 32)
TRANSFORMER = Work(False, "ViT-B", "mixed", 64)
WHOLE_MIXED, WHOLE_DEFAULT = MIXED._replace(whole=True), DEFAULT._replace(whole=True)
WORKS = MIXED, WHOLE_DEFAULT, WHOLE_MIXED, TRANSFORMER, DEFAULT
JOBS = [
    *((work, contestant) for work in WORKS for contestant in (OURS, EAGER)),
    (MIXED, NO_GRAPH),
    *((work, COMPILED) for work in (MIXED, WHOLE_MIXED, TRANSFORMER, DEFAULT, WHOLE_DEFAULT)),
    (TRANSFORMER, NO_GRAPH),
    (DEFAULT, NO_GRAPH),
]


def write_photos(folder):
    """JPEGs of 500 x 375 px with detail at every scale, which decode about as photos do."""
    random, originals = np.random.default_rng(0), []
    for n in range(32):
        scales = (
            random.integers(256, size=(375 // k, 500 // k, 3), dtype=np.uint8)
            for k in (1, 3, 9, 60)
        )
        layers = [Image.fromarray(pixels).resize((500, 375)) for pixels in scales]
        pixels = np.average(layers, axis=0, weights=(1, 1, 2, 6)).astype(np.uint8)
        originals.append(folder / f"{n}.jpg")
        Image.fromarray(pixels).save(originals[-1], quality=90)
    for split, count in (("train", TRAIN_PHOTOS), ("val", VAL_PHOTOS)):
        for n in range(count):
            (parent := folder / split / f"{n % CLASSES:03}").mkdir(parents=True, exist_ok=True)
            shutil.copyfile(originals[n % len(originals)], parent / f"{n}.jpg")
    entry = {"folder": ".", "annotations": ".", "annotation_type": "FOLDER", "n_classes": CLASSES}
    config = {"BASE_DIR": ".", "DATA_DIR": ".", "DATASETS": {"PHOTOS": entry}}
    (folder / "data.yml").write_text(json.dumps(config))


def run(command, deadline):
    """The exit status or None, the output and the complaints, and the seconds that it took."""
    started, pipes = time.monotonic(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, errors="replace", process_group=0) as child:
        try:
            printed = child.communicate(timeout=deadline - started)
            return child.returncode, *printed, time.monotonic() - started
        except subprocess.TimeoutExpired:
            return None, "", "", time.monotonic() - started
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with its loaders and compilers


def measure(job, peer_python, deadline):
    """A result, or the word that stands in its place. Also what there is to tell about it."""
    if deadline - time.monotonic() < FEWEST_SECONDS:
        return "no time", []
    is_ours = job["contestant"] in (OURS, NO_GRAPH)
    script = Path(__file__).with_name("_gpu_ours.py" if is_ours else "_gpu_peer.py")
    command = [sys.executable if is_ours else peer_python, script, json.dumps(job)]
    status, printed, complaints, seconds = run(command, deadline)
    if status != 0:
        return "no time" if status is None else "failed", complaints.splitlines()[-12:]
    warnings = [line for line in complaints.splitlines() if line.startswith("warning:")]
    return json.loads(printed.splitlines()[-1]) | {"seconds": seconds}, warnings


def speed(result):
    if "rate" in result:
        return result["rate"]
    ends = result["epoch_ends"]
    return TRAIN_PHOTOS * (len(ends) - 1) / (ends[-1] - ends[0])


def cell(result):
    if isinstance(result, str):
        return result
    if "rate" in result:
        details = f"{1000 * result['python']:.1f} ms, {result['bytes'] / 1e9:.1f} GB"
    else:
        details = f"{result['seconds']:.0f} s"
    return f"{speed(result):,.0f} ({details})"


def table(results, whole):
    names = [name for name in CONTESTANTS if not (whole and name == NO_GRAPH)]
    lines = [f"| work | {' | '.join(names)} | over {EAGER} | over {COMPILED} |"]
    lines.append("|---|" + "--:|" * (len(names) + 2))
    for work in (work for work in WORKS if work.whole == whole):
        row = {name: results.get((work, name), "no time") for name in names}
        measured = {name: speed(result) for name, result in row.items() if isinstance(result, dict)}
        ratios = [
            f"{measured[OURS] / measured[peer]:.2f}" if {OURS, peer} <= measured.keys() else ""
            for peer in (EAGER, COMPILED)
        ]
        lines.append(f"| {' | '.join([str(work), *map(cell, row.values()), *ratios])} |")
    return "\n".join(lines)


def report(card, checks, results, notes):
    versions = {r["versions"]: None for r in results.values() if "versions" in r}
    parts = [
        TITLE,
        f"{card}, and {available_cores()} cores of {processor()}.",
        "\n".join(f"- {version}" for version in versions),
        "## The step alone",
        "Images a second (the host's time for a step, and the memory that the allocator holds).",
        table(results, whole=False),
        "## The whole command",
        f"Training images a second in the epochs after the first, with loading, validation of "
        f"{VAL_PHOTOS:,} photos and a checkpoint (and the time from start to exit for {EPOCHS} "
        f"epochs of {TRAIN_PHOTOS:,} photos).",
        table(results, whole=True),
        "## Checks and warnings",
        "\n".join(["```", checks, *notes, "```"]),
    ]
    return "\n\n".join(parts) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", "-g", type=int, default=0, metavar="ID")
    parser.add_argument("--output", "-o", type=Path, default=Path("gpu_report.md"))
    parser.add_argument("--minutes", type=float, default=8, help="the limit (default: 8)")
    peer = os.environ.get("PEER_PYTHON", sys.executable)
    parser.add_argument("--peer_python", default=peer, help="default: $PEER_PYTHON, or this one")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes - 5
    if args.output.exists() and not args.output.read_bytes().startswith(TITLE.encode()):
        parser.error(f"{args.output} is no earlier report. Name another file with -o.")
    if not shutil.which(args.peer_python):
        parser.error(f"{args.peer_python} (--peer_python) is not a program.")
    if args.gpu < 0:
        parser.error("--gpu must name a GPU.")
    require_gpu(args.gpu)
    card, results, notes = Card.numbered(args.gpu), {}, []
    args.output.write_text(report(card, "", results, notes))

    doctor = [sys.executable, "-m", "cvfinetune", "doctor", "-g", str(args.gpu)]
    status, printed, complaints, seconds = run(doctor, deadline)
    ending = "ran out of time" if status is None else f"ended with status {status}"
    checks = f"{printed}{complaints * bool(status)}doctor {ending} after {seconds:.0f} s."
    print(checks, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder))
        shared = {"gpu": args.gpu, "folder": folder, "epochs": EPOCHS}
        shared["workers"] = most_workers(available_cores())
        for work, contestant in JOBS:
            job = work._asdict() | shared | {"contestant": contestant}
            results[work, contestant], told = measure(job, args.peer_python, deadline)
            label = f"{'whole command' if work.whole else 'step'}, {work}, {contestant}"
            notes += [f"{label}: {line}" for line in told]
            print(f"{label}: {cell(results[work, contestant])}", flush=True)
            args.output.write_text(report(card, checks, results, notes))
    print(f"The report is {args.output}")
    sys.exit(bool(status) or "failed" in results.values())


if __name__ == "__main__":
    main()
