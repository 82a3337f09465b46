"""Checks the paths that its one argument names, and prints a line for each case and finding."""

import faulthandler
import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import chainer
import numpy as np

from cvfinetune import kernels
from cvfinetune._checks import _step, _units
from cvfinetune.kernels._cards import Card, cudnn_for_old_cards, install_command
from cvfinetune.kernels._examination import MARK, PATIENCE_SECONDS, Finding
from cvfinetune.kernels._verdicts import assuming

_FEWEST_FOR_LARGE_CASES = 4  # multiprocessors; with fewer they would take minutes


def _say(**message: Any) -> None:
    print(MARK + json.dumps(message), flush=True)
    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)  # also ends a hung kernel


def main(gpu: int, backend: str, precision: str, passed: list[str], paths: list[str]) -> None:
    _say()
    device = chainer.get_device(gpu)
    device.use()
    card = Card.numbered(gpu) if gpu >= 0 else None
    large = card is not None and card.multiprocessors >= _FEWEST_FOR_LARGE_CASES
    for path in paths:
        if card and (lack := _lack(path, card, passed)):
            _say(finding=Finding(path, lack, is_fault=False))
            continue
        with assuming([*passed, path]), kernels.using_backend(backend, required=False):
            try:
                finding = _finding(path, _cases(path, device, precision, large), precision)
            except _Failure as failure:
                is_conclusive = not isinstance(failure.__cause__, MemoryError)
                _say(finding=Finding(path, str(failure), is_conclusive=is_conclusive))
                return  # after an error, CUDA may refuse all further work
        _say(finding=finding)
        passed += [path] * (not finding.problem)


class _Failure(Exception):
    pass


def _cases(path: str, device: Any, precision: str, large: bool) -> dict[str, Callable[[], float]]:
    if path in _step.CHECKS:
        return {path: functools.partial(_step.CHECKS[path], device, precision, large)}
    cases = _units.CASES | (_units.LARGE_CASES if large else {})
    cases |= _units.FROZEN_CASES if device.xp is np else {}
    return {
        name: functools.partial(_units.error_of, case, device, precision)
        for name, case in cases.items()
        if case.path == path
    }


def _finding(path: str, cases: dict[str, Callable[[], float]], precision: str) -> Finding:
    errors = []
    for name, case in cases.items():
        _say(case=f"{name} in {precision}")
        try:
            errors.append(case())
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise _Failure(
                f"FAILED: {name} in {precision}: {type(error).__name__}: {reason}"
            ) from error
        if not errors[-1] <= _units.TOLERANCES[precision]:
            return Finding(path, f"WRONG: {name} in {precision} is off by {errors[-1]:.1e}")
    return Finding(path, None, len(errors), max(errors))


def _lack(path: str, card: Card, passed: list[str]) -> str | None:
    from cvfinetune.kernels.cuda import _cublas, _cudnn

    if path == "graph" and (missing := {"products", "update"} - set(passed)):
        return f"it needs the path {min(missing)}"
    try:
        if path == "products":
            _cublas.library()
        elif path == "convolution" and card.capability < _cudnn.oldest_capability():
            return f"{card} is too old for {_cudnn.version()}. {cudnn_for_old_cards()}"
    except OSError as error:
        return f"{error}. Run {install_command()}."
    return None


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
