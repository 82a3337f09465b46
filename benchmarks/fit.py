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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="class folders, or a CSV of path and label")
    parser.add_argument("test", help="likewise")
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
    train, test = read_photos(args.train), read_photos(args.test)
    samples = {
        name: [
            (str(photo.path), train.class_names.index(photo.label))
            for photo in split.photos(Role.TRAIN)
        ]
        for name, split in (("train", train), ("test", test))
    }
    print(f"{processor()}, {threads} threads", flush=True)
    theirs = tuned_script(args.peer_python, samples, threads)

    def fit(label, cache, *flags):
        os.environ["CVFINETUNE_CACHE"] = cache
        with tempfile.TemporaryDirectory() as run:
            command = [sys.executable, "-m", "cvfinetune", "fit", args.train, "--test", args.test]
            seconds, _ = timed([*command, *flags, "-o", run], threads)
            scores = json.loads(Path(run, "scores.json").read_text())
            record = yaml.safe_load(Path(run, "fit.yml").read_text())
        print(
            f"fit {label}: {scores['accuracy']:.1%} in {seconds:.1f} s, {seconds / theirs:.2f} of "
            f"its time; calibration error {scores['calibration_error']:.3f}; "
            f"{record['chosen']} at {record['plan']['input_size']} px",
            flush=True,
        )

    minutes = [f"{share * theirs / 60:.2f}" for share in args.budgets]
    for flags in [[], *(["--minutes", budget] for budget in minutes)]:
        with tempfile.TemporaryDirectory() as cache:
            fit(" ".join(flags) or "by default", cache, *flags)
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm") * args.only_head:
            fit(f"--only_head, {state}", cache, "--only_head")


if __name__ == "__main__":
    main()
