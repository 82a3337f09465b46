"""How many threads the CPU kernels use."""

import functools
import math
import os
from pathlib import Path

from cvfinetune.errors import UserError

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")

_chosen: int | None = None


def available_cores() -> int:
    """The cores that CPU affinity and cgroup quotas leave to this process."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([cores, *_cgroup_quotas()])


def available_threads() -> int:
    """The cores that CPU affinity, cgroup quotas and OMP_NUM_THREADS leave to this process."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return min(available_cores(), int(outermost))
    return available_cores()


def set_threads(n: int) -> None:
    """Sets the number of threads of the CPU kernels. The default is `available_threads()`."""
    global _chosen  # noqa: PLW0603
    if n < 1:
        raise UserError(f"The number of threads must be at least 1, not {n}.")
    _chosen = int(n)


def thread_count() -> int:
    """The number of threads that the CPU kernels are to use now."""
    return _chosen or _default_count()


@functools.cache
def _default_count() -> int:
    return available_threads()


def _cgroup_quotas() -> list[int]:
    """The quota, in whole cores, of each control group that this process is inside."""
    quotas = []
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controllers / level for level in (group, *group.parents)):
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            match " ".join(_read(folder / name) for name in names).split():
                case [quota, period] if quota.isdecimal():
                    quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
