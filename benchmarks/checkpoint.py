"""How long a ResNet-50 checkpoint with Adam's state stalls training, beside torch.save and a sync.

Also how long it takes from `resume` to the first batch, early and late in a long epoch.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import chainer
import numpy as np
from _peers import add_peer_option, processor

from cvfinetune.data import Loader
from cvfinetune.models import ModelFactory
from cvfinetune.training import resume
from cvfinetune.training.extensions import IntervalSnapshot

ROUNDS, IMAGES = 7, 1_000_000
PEER = """
import os, sys, time, numpy, torch
with numpy.load(sys.argv[1]) as file:
    tensors = {key: torch.from_numpy(file[key]) for key in file if file[key].dtype == "float32"}
for _ in sys.stdin:
    start = time.perf_counter()
    with open(sys.argv[1] + ".pt", "wb") as file:
        torch.save(tensors, file)
        file.flush()
        os.fsync(file.fileno())
    print(time.perf_counter() - start, flush=True)
"""


def new_trainer(out):
    optimizer = chainer.optimizers.Adam().setup(ModelFactory.new("cvmodelz.ResNet50"))
    for param in optimizer.target.params():
        param.grad = np.ones_like(param.array)
    optimizer.update()
    updater = chainer.training.StandardUpdater(Loader(range(IMAGES), 32, seed=0), optimizer)
    trainer = chainer.training.Trainer(updater, out=out)
    trainer._start_at = time.perf_counter()  # as if it were running
    return trainer


def stall(trainer, snapshot):
    snapshot.initialize(trainer)
    start = time.perf_counter()
    snapshot(trainer)
    seconds = time.perf_counter() - start
    snapshot.finalize()
    return seconds


def resuming(trainer, snapshot, position):
    loader = trainer.updater.get_iterator("main")
    loader.current_position = position
    stall(trainer, snapshot)
    fresh = new_trainer(trainer.out)
    start = time.perf_counter()
    resume(fresh, trainer.out)
    next(fresh.updater.get_iterator("main"))
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_option(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as out:
        trainer, snapshot = new_trainer(out), IntervalSnapshot(save_minutes=1e-12)
        stall(trainer, snapshot)
        latest = Path(out, "checkpoints/latest_ckpt.npz")
        command = [args.peer_python, "-c", PEER, latest]
        ours, theirs = [], []
        with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as peer:
            for _ in range(ROUNDS):
                print(file=peer.stdin, flush=True)
                theirs.append(float(peer.stdout.readline()))
                ours.append(stall(trainer, snapshot))
        ours, theirs = statistics.median(ours), statistics.median(theirs)
        print(f"{processor()}, {latest.stat().st_size / 1e6:.0f} MB")
        print(f"stall {ours:.3f} s, torch.save and sync {theirs:.3f} s: {ours / theirs:.2f} of it")
        for position in (32, IMAGES - 64):
            seconds = statistics.median(resuming(trainer, snapshot, position) for _ in range(3))
            print(f"resuming at image {position:,} of {IMAGES:,}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
