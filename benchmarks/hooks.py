"""What the rate hook and a scheduler add to Chainer's plain optimizer update for ResNet-50."""

import statistics
import time

import chainer
import numpy as np
from _peers import processor

from cvfinetune.models import ModelFactory
from cvfinetune.optimizer_hooks import FinetuneLR
from cvfinetune.schedules import OneCycle
from cvfinetune.training.extensions import Scheduler


def stepper(hooked):
    model = ModelFactory.new("cvmodelz.ResNet50")
    optimizer = chainer.optimizers.MomentumSGD().setup(model)
    for param in model.params():
        param.grad = np.ones_like(param.array)
    if not hooked:
        return optimizer.update
    optimizer.add_hook(FinetuneLR(["backbone"], 0.1))
    iterator = chainer.iterators.SerialIterator([0], 1)
    trainer = chainer.training.Trainer(chainer.training.StandardUpdater(iterator, optimizer))
    trainer.extend(scheduler := Scheduler({"lr": OneCycle(1000, 0.01)}))
    scheduler.initialize(trainer)
    return lambda: (optimizer.update(), scheduler(trainer))


def main():
    steps = {"plain": stepper(False), "hooked": stepper(True)}
    times = {name: [] for name in steps}
    for _ in range(40):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    plain, hooked = (statistics.median(times[name]) for name in steps)
    print(processor())
    print(f"plain {plain * 1e3:.1f} ms, hooked {hooked * 1e3:.1f} ms: {hooked / plain - 1:+.0%}")


if __name__ == "__main__":
    main()
