"""Checks the back ends of one device for `doctor`. It prints a JSON line for each finding."""

import json
import sys
import traceback
from typing import Any

import chainer
import numpy as np

from cvfinetune import kernels
from cvfinetune.errors import UserError
from cvfinetune.kernels._checks import CASES, TOLERANCES, compare

_REMEDIES = {
    "onednn": "On x86-64 Linux, pip install onednn-cpu-gomp==2023.2.0. It also needs libgomp.",
    "cudnn": 'In the checkout, pip install ".[cuda12]" or ".[cuda13]", whichever matches CuPy.',
}


def _say(kind: str, text: str) -> None:
    print(json.dumps([kind, text]), flush=True)


def main(gpu: int, fast_backend: str) -> None:
    try:
        device = chainer.get_device(-1) if gpu == -1 else _select(gpu)
    except UserError as error:
        _say("note", f"Not available. {error}")
        return
    if device.xp is not np:
        _list_gpus(device.xp.cuda.runtime)
    for backend in ("chainer", fast_backend):
        _say("step", f"loading {backend}")
        try:
            with kernels.using_backend(backend), chainer.using_device(device):
                _say("note", f"--backend {backend}: {kernels.describe_backend(device.xp)}")
                for precision in TOLERANCES:
                    _check(device, precision)
        except UserError as error:
            _say("note", f"--backend {backend}: not available. {error} {_REMEDIES[backend]}")


def _select(gpu: int) -> chainer.backend.Device:
    from cvfinetune._ranks import world
    from cvfinetune.finetuner._machine import select_device  # slow to import

    return select_device([gpu], world())


def _list_gpus(runtime: Any) -> None:
    driver = runtime.driverGetVersion()
    _say("note", f"The driver supports CUDA {driver // 1000}.{driver % 1000 // 10}.")
    for number in range(runtime.getDeviceCount()):
        card = runtime.getDeviceProperties(number)
        memory = f"{card['totalGlobalMem'] / 2**30:.0f} GiB"
        capability = f"compute capability {card['major']}.{card['minor']}"
        _say("note", f"GPU {number}: {card['name'].decode()}, {memory}, {capability}")


def _check(device: chainer.backend.Device, precision: str) -> None:
    try:
        with kernels.using_precision(precision, device.xp):
            pass
    except UserError:
        return  # this device has no such arithmetic
    results = []
    for name in CASES:
        _say("step", f"{name} in {precision}")
        try:
            error, accelerated = compare(name, device, precision)
        except Exception as failure:
            traceback.print_exc()
            _say("failed", f"  FAILED: {name} in {precision}: {failure!r}")
            continue
        if error <= TOLERANCES[precision]:
            results.append((error, accelerated))
        else:
            _say("failed", f"  WRONG: {name} in {precision} is off by {error:.1e}")
    text = f"  {precision}: {len(results)} of {len(CASES)} kernels agree"
    if results:
        errors, fast = zip(*results, strict=True)
        text += f" to {max(errors):.0e}" + f", {sum(fast)} of them on this back end" * any(fast)
    _say("note", text)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
