"""Times ResNet-50's training step on a GPU, beside PyTorch and stock Chainer. It needs no network.

Each figure comes from a process of its own, which may be the peer's: hence the late imports.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time

import numpy as np
from _peers import add_peer_option
from _worker import CLASSES, MOMENTUM, RATE

CONTESTANTS = ("ours", "PyTorch", "torch.compile", "stock Chainer")


@contextlib.contextmanager
def pytorch(job, images, labels):
    import timm
    import torch

    on_gpu, mixed = job.gpu >= 0, job.precision == "mixed"
    device = torch.device(job.gpu if on_gpu else "cpu")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = job.precision == "tf32"
    torch.backends.cuda.matmul.allow_tf32 = job.precision == "tf32"
    layout = {"device": device, "memory_format": torch.channels_last}
    model = timm.create_model(job.model.lower(), num_classes=CLASSES).to(**layout)
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**12, enabled=mixed)
    x, t = torch.from_numpy(images).to(**layout), torch.from_numpy(labels).to(device, torch.long)
    if job.contestant == "torch.compile":
        model = torch.compile(model)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16, enabled=mixed):
            loss = torch.nn.functional.cross_entropy(model(x), t)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    memory = torch.cuda.synchronize, torch.cuda.empty_cache, torch.cuda.memory_reserved
    with torch.cuda.device(job.gpu):
        yield step, memory if on_gpu else None, f"PyTorch {torch.__version__}"


@contextlib.contextmanager
def on_chainer(job, images, labels):
    import chainer

    from cvfinetune import kernels
    from cvfinetune.models import Classifier, ModelFactory
    from cvfinetune.optimizers import LossScale, Update

    device, memory = chainer.get_device(job.gpu), None
    model = ModelFactory.new(f"cvmodelz.{job.model}", n_classes=CLASSES)
    classifier = Classifier(model).to_device(device)
    optimizer = chainer.optimizers.MomentumSGD(RATE, MOMENTUM).setup(classifier)
    update = Update(optimizer, loss_scale=LossScale() if job.precision == "mixed" else None)
    fast = "auto"
    if job.gpu >= 0:
        fast, pool = "cudnn", device.xp.get_default_memory_pool()
        memory = device.device.synchronize, pool.free_all_blocks, pool.total_bytes
    x, t = device.send((images, labels))
    with (
        chainer.using_device(device),
        kernels.using_backend(fast if job.contestant == "ours" else "chainer"),
        kernels.using_precision(job.precision, device.xp),
    ):
        yield lambda: update(classifier, x, t), memory, kernels.describe_backend(device.xp)


def work(job):
    """Images per second, the bytes that the allocator's pool grew to, and what computed it."""
    random = np.random.default_rng(0)
    images = random.standard_normal((job.batch, 3, job.size, job.size), np.float32)
    labels = random.integers(CLASSES, size=job.batch, dtype=np.int32)
    setup = pytorch if "torch" in job.contestant.lower() else on_chainer
    with setup(job, images, labels) as (step, memory, description):
        wait, release, reserved = memory or [lambda: None] * 3

        def images_per_second():
            start = time.perf_counter()
            for _ in range(job.steps):
                step()
            wait()
            return job.steps * job.batch / (time.perf_counter() - start)

        images_per_second()  # compiles kernels, and searches for algorithms
        release()  # the search's workspaces
        rate = statistics.median(images_per_second() for _ in range(job.rounds))
        return rate, reserved(), description


def measure(job):
    """As `work`, or None if that fails, as it may for lack of memory."""
    python = job["peer_python"] if "torch" in job["contestant"].lower() else sys.executable
    command = [python, __file__, "--work", json.dumps(job)]
    child = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    return None if child.returncode else json.loads(child.stdout.splitlines()[-1])


def cell(result):
    if result is None:
        return "failed"
    return f"{result[0]:,.1f}" + (f" ({result[1] / 1e9:.1f} GB)" if result[1] else "")


def main():
    def shape(text):
        batch, size = map(int, text.split("x"))
        return batch, size

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_peer_option(parser)
    parser.add_argument("--gpu", "-g", type=int, default=0, help="-1 tries the script on the CPU")
    parser.add_argument("--model", default="ResNet50", choices=("ResNet18", "ResNet50"))
    shapes, precisions = [(64, 224), (24, 448)], ("fp32", "tf32", "mixed")
    parser.add_argument("--shapes", type=shape, nargs="+", default=shapes, metavar="BATCHxSIZE")
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions[1:])
    parser.add_argument("--no_references", action="store_true", help="only ours and eager PyTorch")
    parser.add_argument("--steps", type=int, default=20, help="in each round")
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms up")
    args = parser.parse_args()
    if min(args.steps, args.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    from cvfinetune._ranks import world
    from cvfinetune.finetuner._machine import select_device

    select_device([args.gpu], world())  # says why a GPU cannot be had
    names = CONTESTANTS[:2] if args.no_references else CONTESTANTS
    where = "the CPU" if args.gpu < 0 else f"GPU {args.gpu}"
    print(f"{args.model} on {where}: images per second (peak memory)\n")
    print(f"| work | {' | '.join(names)} | ours / PyTorch |\n|---|" + "--:|" * (len(names) + 1))
    descriptions, complete = {}, True
    for batch, size in args.shapes:
        for precision in args.precisions:
            job = vars(args) | {"batch": batch, "size": size, "precision": precision}
            ours, peer, *_ = results = [measure(job | {"contestant": name}) for name in names]
            descriptions |= {result[2]: None for result in (ours, peer) if result}
            complete &= bool(ours and peer)
            cells = [*map(cell, results), f"{ours[0] / peer[0]:.2f}" if ours and peer else ""]
            print(f"| {batch}x{size} {precision} | {' | '.join(cells)} |", flush=True)
    print(f"\n{'; '.join(descriptions)}.")
    sys.exit(not complete)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        print(json.dumps(work(argparse.Namespace(**json.loads(sys.argv[2])))))
    else:
        main()
