"""Times the Python of a GPU step, replayed and eager. It needs no GPU:

make test-emulated ARGS=--version && .venv-cuda13/bin/python benchmarks/gpu_python.py

The emulator computes nothing here, but its own Python is in the times, in place of CUDA's calls.
"""

import statistics
import time
import timeit

import chainer
from _gpu_ours import stepper
from _peers import processor

from cvfinetune import kernels
from tests import emulator


def milliseconds(model, contestant):
    device = chainer.get_device(0)
    job = {"model": model, "precision": "mixed", "batch": 8, "contestant": contestant}
    with emulator.dry(), kernels.using_precision("mixed", device.xp):
        step = stepper(job, device)
        timeit.timeit(step, number=5)
        return 1000 * statistics.median(
            timeit.repeat(step, timer=time.process_time, number=1, repeat=30)
        )


print(f"{processor()}\n\n| model | replayed, ms | --no_graph, ms |\n|---|--:|--:|")
for name in ("ResNet-50", "ViT-B"):
    print(f"| {name} | {milliseconds(name, 'ours'):.1f} | {milliseconds(name, '--no_graph'):.0f} |")
