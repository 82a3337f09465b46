"""`cvfinetune fit` with an empty cache, from process start, beside a tuned PyTorch script."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import yaml
from _peers import add_peer_option, processor, timed, tuned_script

from cvfinetune import kernels
from cvfinetune.data import Role, read_photos
from cvfinetune.tasks import new_task

SCORES = (
    *("accuracy", "balanced_accuracy", "calibration_error", "mean_average_precision", "macro_f1"),
    *("r2", "mean_absolute_error", "interval_coverage"),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="class folders, or a CSV of path and label")
    parser.add_argument("test", help="likewise")
    parser.add_argument("--task", default="classification", help="others only time the script")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1])
    parser.add_argument("--whole_frame", action="store_true", help="the script does not crop")
    parser.add_argument("--keep", metavar="FOLDER", help="for the runs")
    parser.add_argument(
        "--budgets",
        type=float,
        nargs="*",
        default=[],
        metavar="SHARE",
        help="also run with --minutes at these shares of the script's time",
    )
    parser.add_argument("--only_head", action="store_true", help="also that, cold and then warm")
    add_peer_option(parser)
    args = parser.parse_args()
    threads = kernels.available_threads()
    samples = script_samples(args.train, args.test, new_task(args.task))
    samples["whole_frame"] = args.whole_frame
    print(f"{processor()}, {threads} threads", flush=True)
    theirs = tuned_script(args.peer_python, samples, threads, args.task == "classification")

    def fit(label, cache, *flags):
        os.environ["CVFINETUNE_CACHE"] = cache
        with tempfile.TemporaryDirectory() as folder:
            run = Path(args.keep or folder, label)
            command = [sys.executable, "-m", "cvfinetune", "fit", args.train, "--test", args.test]
            seconds, _ = timed([*command, "--task", args.task, *flags, "-o", run], threads)
            scores = json.loads((run / "scores.json").read_text())
            record = yaml.safe_load((run / "fit.yml").read_text())
        figures = ", ".join(f"{name} {scores[name]:.3f}" for name in SCORES if name in scores)
        print(
            f"fit, {label}: {seconds:.0f} s, {seconds / theirs:.2f} of its time; {figures}; "
            f"{record['chosen']} at {record['plan']['input_size']} px",
            flush=True,
        )

    minutes = [f"{share * theirs / 60:.2f}" for share in args.budgets]
    for flag, values in ("seed", args.seeds), ("minutes", minutes):
        for value in values:
            with tempfile.TemporaryDirectory() as cache:
                fit(f"{flag} {value}", cache, f"--{flag}", str(value))
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm") * args.only_head:
            fit(f"only the head, {state}", cache, "--only_head")


def script_samples(train, test, task):
    """Where the targets are no classes, the script learns the task's strata, at the same cost."""
    samples, numbers = {}, {}
    for name, source in ("train", train), ("test", test):
        photos = read_photos(source, task=task).photos(Role.TRAIN)
        strata = task.strata([photo.label for photo in photos])
        samples[name] = [
            (str(photo.path), numbers.setdefault(stratum, len(numbers)))
            for photo, stratum in zip(photos, strata, strict=True)
        ]
    return samples


if __name__ == "__main__":
    main()
