"""Times training steps and inference on the CPU, beside PyTorch and stock Chainer."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import chainer
import numpy as np
import threadpoolctl
from _peers import add_peer_option, environment, processor

from cvfinetune import kernels
from cvfinetune.models import ModelFactory


class Work(NamedTuple):
    model: str
    mode: str
    batch: int
    size: int

    def __str__(self):
        return f"{self.model} {self.mode} {self.batch}x{self.size}"


class Result(NamedTuple):
    seconds: float
    peak_bytes: int
    description: str


MODELS = ("ResNet18", "ResNet50")
WORKS = [
    *(Work(model, "train", *batch) for model in MODELS for batch in ((16, 224), (4, 448))),
    *(Work(model, "infer", batch, 224) for model in MODELS for batch in (1, 32)),
    Work("ResNet50Layers", "train", 16, 224),
    Work("InceptionV3", "train", 16, 299),
    Work("DINOv2", "train", 16, 224),
    *(Work("DINOv2", "infer", batch, 224) for batch in (1, 16)),
    *(
        Work(model, mode, 16, 224)
        for mode in ("train", "infer")
        for model in ("ConvNeXt-T", "EfficientNet-B0", "MobileNetV3-L")
    ),
]


def measure(work, contestants, args):
    """Each contestant's turns, taken in alternation so that all meet the same disturbances."""
    turns = {name: [] for name in contestants}
    with contextlib.ExitStack() as stack:
        workers = {}
        for name in contestants:
            python = args.peer_python if name == "pytorch" else sys.executable
            command = [python, Path(__file__).with_name("_worker.py"), name, *map(str, work)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            worker = subprocess.Popen(command, env=environment(args.threads), **pipes)
            workers[name] = stack.enter_context(worker)
        for turn in range(1 + args.rounds):
            for name, worker in workers.items():
                if name == "stock" and turn > 1:  # it is slow enough for one turn to tell
                    continue
                print(file=worker.stdin, flush=True)
                if not (reply := worker.stdout.readline()):
                    sys.exit(f"{name} failed at {work}")
                turns[name].append(Result(*json.loads(reply)))
                time.sleep(0.15)  # until its threads stop spinning
    return {name: results[1:] for name, results in turns.items()}  # the first one warms up


def matrix_product_rate(threads):
    """The best FLOP/s of NumPy's BLAS on large square matrices."""
    a, out = np.ones((2, 3072, 3072), np.float32)
    times = []
    with threadpoolctl.threadpool_limits(threads):
        for _ in range(5):
            start = time.perf_counter()
            np.matmul(a, a.copy(), out=out)
            times.append(time.perf_counter() - start)
    return 2 * len(a) ** 3 / min(times)


def operations(work):
    """The FLOPs of the work's convolutions and linear layers, if they are computed directly."""
    layers = []

    class Count(chainer.LinkHook):
        def forward_postprocess(self, args):
            if hasattr(args.link, "W"):
                layers.append(2 * args.out.size * args.link.W.array[0].size)

    with Count(), chainer.using_config("train", False), chainer.no_backprop_mode():
        model = ModelFactory.new(f"cvmodelz.{work.model}")
        model(np.zeros((1, 3, work.size, work.size), np.float32))
    # A step has two gradients for each layer, but none for the images.
    return work.batch * (3 * sum(layers) - layers[0] if work.mode == "train" else sum(layers))


def seconds(results):
    return statistics.median(result.seconds for result in results)


def row(work, results, rate):
    ours = results["ours"]
    cells = [str(work), f"{seconds(ours) * 1e3:,.0f} ms"]
    for name in ("pytorch", "stock"):
        if theirs := results.get(name):
            cells += [f"{seconds(theirs) * 1e3:,.0f} ms", f"{seconds(theirs) / seconds(ours):.2f}"]
            if len(theirs) > 1:
                ratios = [b.seconds / a.seconds for a, b in zip(ours, theirs, strict=True)]
                cells[-1] += f" ({min(ratios):.2f} to {max(ratios):.2f})"
        else:
            cells += ["", ""]
    share = f"{operations(work) / seconds(ours) / rate:.0%}" if work.model in MODELS else ""
    peaks = " / ".join(
        f"{results[name][-1].peak_bytes / 1e9:.2f}" if name in results else "-"
        for name in ("ours", "pytorch", "stock")
    )
    return f"| {' | '.join([*cells, share, peaks])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_option(parser)
    parser.add_argument("--threads", type=int, default=kernels.available_threads())
    parser.add_argument("--rounds", type=int, default=3, help="timed turns of each contestant")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="rows with any such text, such as 'ResNet18 infer'"
    )
    parser.add_argument("--no_stock", action="store_true", help="leave out stock Chainer")
    args = parser.parse_args()
    works = [work for work in WORKS if any(text in str(work) for text in args.only)]
    if not works:
        parser.error(f"--only matches none of: {', '.join(map(str, WORKS))}")
    if min(args.rounds, args.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    rate = matrix_product_rate(args.threads)
    print(f"{processor()}. Matrix product: {rate / 1e9:.0f} GFLOP/s.\n")
    print(
        "| work | ours | PyTorch | speed-up (range) | stock Chainer | speed-up "
        "| share of matrix rate | peak GB: ours / PyTorch / stock |\n|---|" + "--:|" * 7
    )
    descriptions = {}
    for work in works:
        contestants = ["ours"] + ["pytorch"] * (work.model != "ResNet50Layers")
        results = measure(work, contestants + ["stock"] * (not args.no_stock), args)
        descriptions |= {results[name][0].description: None for name in contestants}
        print(row(work, results, rate), flush=True)
    print(f"\n{'; '.join(descriptions)}.")


if __name__ == "__main__":
    main()
