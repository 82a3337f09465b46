"""Images per second of one and of two MPI ranks, one thread each: ResNet-18, batch 32 at 224 px."""

import statistics
import subprocess
import sys
import time

from _peers import environment, processor

BATCH, STEPS, ROUNDS = 32, 3, 3


def as_rank():
    import chainer
    import numpy as np

    from cvfinetune._ranks import join
    from cvfinetune.models import Classifier, ModelFactory
    from cvfinetune.optimizers import Update

    ranks = join()
    classifier = Classifier(ModelFactory.new("cvmodelz.ResNet18", n_classes=50))
    optimizer = chainer.optimizers.MomentumSGD(1e-4).setup(classifier)
    optimizer.update = Update(optimizer, seed=0)
    images = np.random.randn(BATCH, 3, 224, 224).astype(np.float32)
    times = []
    for _ in range(1 + STEPS):
        start = time.perf_counter()
        optimizer.update(classifier, images, np.arange(BATCH))
        times.append(time.perf_counter() - start)
    if ranks.is_first:
        print(ranks.size * BATCH / statistics.median(times[1:]))


def main():
    rates = {1: [], 2: []}
    for _ in range(ROUNDS):
        for n, found in rates.items():
            command = ["mpiexec", "-n", str(n), sys.executable, __file__, "--rank"]
            found.append(float(subprocess.check_output(command, env=environment(1))))
    one, two = map(statistics.median, rates.values())
    print(processor())
    print(f"1 rank {one:.1f} images/s, 2 ranks {two:.1f} images/s: {two / one:.2f} times")


if __name__ == "__main__":
    as_rank() if "--rank" in sys.argv else main()
