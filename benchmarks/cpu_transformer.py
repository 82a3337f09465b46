"""Times DINOv2-small's training step and inference on the CPU, beside timm on PyTorch.

Each contestant is this script in a process of its own, which takes a turn for each line it reads.
"""

import argparse
import contextlib
import json
import resource
import statistics
import subprocess
import sys
import time

import numpy as np
from _peers import add_peer_option, environment, processor

WORKS = [("infer", 1), ("infer", 16), ("train", 16)]
SIZE, CLASSES, RATE, MOMENTUM = 224, 50, 1e-4, 0.9
TURN_SECONDS = 0.5  # short work is repeated for this long


@contextlib.contextmanager
def pytorch(training, images, labels):
    import timm
    import torch

    model = timm.create_model("vit_small_patch14_dinov2", img_size=SIZE, num_classes=CLASSES)
    optimizer = torch.optim.SGD(model.train(training).parameters(), RATE, MOMENTUM)
    x, t = torch.from_numpy(images), torch.from_numpy(labels).long()

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), t).backward()
        optimizer.step()

    with torch.inference_mode(not training):
        yield step if training else lambda: model(x), f"PyTorch {torch.__version__}"


@contextlib.contextmanager
def ours(training, images, labels):
    import chainer

    from cvfinetune import kernels
    from cvfinetune.models import ModelFactory

    model = ModelFactory.new("facebook/dinov2-small", n_classes=CLASSES)
    optimizer = chainer.optimizers.MomentumSGD(RATE, MOMENTUM).setup(model)

    def step():
        optimizer.update(lambda: chainer.functions.softmax_cross_entropy(model(images), labels))

    if training:
        yield step, kernels.describe_backend(np)
        return
    with chainer.using_config("train", False), chainer.no_backprop_mode(), kernels.fixed_weights():
        yield lambda: model(images), kernels.describe_backend(np)


def take_turns(contestant, mode, batch):
    random = np.random.default_rng(0)
    images = random.standard_normal((int(batch), 3, SIZE, SIZE), np.float32)
    labels = random.integers(CLASSES, size=int(batch), dtype=np.int32)
    setup = {"ours": ours, "pytorch": pytorch}[contestant]
    with setup(mode == "train", images, labels) as (run, description):
        for _ in sys.stdin:
            times = []
            while sum(times) < TURN_SECONDS:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peak *= 1 if sys.platform == "darwin" else 1024
            print(json.dumps([statistics.median(times), peak, description]), flush=True)


def measure(work, args):
    """Each contestant's turns, taken in alternation so that both meet the same disturbances."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        turns = {}
        for name, python in {"ours": sys.executable, "pytorch": args.peer_python}.items():
            command = [python, __file__, "--contestant", name, *map(str, work)]
            worker = subprocess.Popen(command, env=environment(args.threads), **pipes)
            turns[stack.enter_context(worker)] = []
        for _ in range(1 + args.rounds):
            for worker, results in turns.items():
                print(file=worker.stdin, flush=True)
                if not (reply := worker.stdout.readline()):
                    sys.exit(f"{worker.args} failed")
                results.append(json.loads(reply))
                time.sleep(0.15)  # until its threads stop spinning
    return [results[1:] for results in turns.values()]  # the first one warms up


def main():
    from cvfinetune import kernels

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_peer_option(parser)
    parser.add_argument("--threads", type=int, default=kernels.available_threads())
    parser.add_argument("--rounds", type=int, default=5, help="timed turns of each contestant")
    args = parser.parse_args()
    if min(args.rounds, args.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    print("| work | ours | PyTorch | speed-up (range) | peak GB: ours / PyTorch |")
    print("|---|--:|--:|--:|--:|")
    for mode, batch in WORKS:
        sides = measure((mode, batch), args)
        mine, theirs = (statistics.median(turn[0] for turn in side) for side in sides)
        ratios = [b[0] / a[0] for a, b in zip(*sides, strict=True)]
        peaks = " / ".join(f"{side[-1][1] / 1e9:.2f}" for side in sides)
        print(
            f"| {mode} {batch}x{SIZE} | {mine * 1e3:,.0f} ms | {theirs * 1e3:,.0f} ms | "
            f"{theirs / mine:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) | {peaks} |",
            flush=True,
        )
    print(f"\n{processor()}; {'; '.join(side[0][2] for side in sides)}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--contestant"]:
        take_turns(*sys.argv[2:])
    else:
        main()
