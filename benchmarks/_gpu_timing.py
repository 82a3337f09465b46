"""What both sides of gpu_report.py share."""

import statistics
import time

CLASSES, SIZE, DECAY = 200, 224, 5e-4
_WARM_UP, _ROUNDS, _STEPS = 6, 5, 10


def images_per_second(step, wait, release_memory, batch):
    """The median of some rounds, and the host's time for a step that finds the GPU idle."""

    def seconds(steps, waits):
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if waits:
            wait()
        return time.perf_counter() - start

    seconds(1, True)
    release_memory()  # the workspaces of the search for algorithms
    seconds(_WARM_UP, True)
    rate = _STEPS * batch / statistics.median(seconds(_STEPS, True) for _ in range(_ROUNDS))
    return {"rate": rate, "python": statistics.median(seconds(1, False) for _ in range(_STEPS))}
