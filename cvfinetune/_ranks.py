"""The processes that train one model together: just this one, until `join` is called."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace, TracebackType
from typing import Any, TypeVar

from cvfinetune.errors import UserError

T = TypeVar("T")

# What Open MPI, MVAPICH, MPICH or Intel MPI, and Slurm's srun tell a process: (size, rank).
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


class Ranks:
    """One process on its own. With several, every rank must make the same calls in order."""

    comm: Any = None
    rank = local_rank = 0
    size = local_size = 1

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def from_first(self, compute: Callable[[], T]) -> T:
        """The first rank's result, on every rank."""
        return compute()

    def first_on_each_machine(self, compute: Callable[[], T]) -> T:
        """Run on every rank, but on one per machine before the others."""
        return compute()

    def average(self, arrays: Sequence[Any]) -> None:
        """Replace each array by its mean over the ranks."""

    def share_weights(self, link: Any) -> None:
        """Give every rank the first one's parameters."""

    def abort_at_exit(self) -> None:
        """End the other ranks when this one ends, for they would wait for it forever."""


class _MPIRanks(Ranks):
    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.rank, self.size = comm.rank, comm.size
        self.local_rank, self.local_size = comm.intra_rank, comm.intra_size

    def gather(self, value: T) -> list[T]:
        return self.comm.mpi_comm.allgather(value)

    def from_first(self, compute: Callable[[], T]) -> T:
        # Not ChainerMN's bcast_obj or mpi4py's plain one: a checkpoint may exceed 2 GB.
        from mpi4py.util import pkl5

        return pkl5.Intracomm(self.comm.mpi_comm).bcast(compute() if self.is_first else None)

    def first_on_each_machine(self, compute: Callable[[], T]) -> T:
        early = [compute()] if self.local_rank == 0 else []
        self.comm.mpi_comm.Barrier()
        return early[0] if early else compute()

    def average(self, arrays: Sequence[Any]) -> None:
        # ChainerMN averages a link's gradients in place, so the arrays pose as those.
        params = [(n, SimpleNamespace(data=a, grad=a)) for n, a in enumerate(arrays)]
        self.comm.multi_node_mean_grad(SimpleNamespace(namedparams=lambda: params))

    def share_weights(self, link: Any) -> None:
        self.comm.bcast_data(link)

    def abort_at_exit(self) -> None:
        from mpi4py.run import set_abort_status

        set_abort_status(1)


_world = Ranks()


def world() -> Ranks:
    return _world


def launched_size() -> int:
    return next((int(os.environ[size]) for size, _ in _LAUNCHERS if size in os.environ), 1)


def launched_rank() -> int:
    return next((int(os.environ.get(r, "0")) for size, r in _LAUNCHERS if size in os.environ), 0)


def join(*, on_gpu: bool = False, comm: Any = None) -> Ranks:
    """Join the other processes of the MPI job, through a given ChainerMN communicator or ours."""
    global _world  # noqa: PLW0603 (MPI has one world per process)
    if _world.comm is None:
        _end_job_on_errors()
    if comm is not None or _world.comm is None or on_gpu != hasattr(_world.comm, "nccl_comm"):
        _world = _MPIRanks(comm or _new_communicator(on_gpu))
    return _world


def _new_communicator(on_gpu: bool) -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UserError(
            f"This is an MPI job, but mpi4py cannot be loaded ({str(error).splitlines()[0]}). "
            "Install cvfinetune with its `mpi` extra, and an MPI library such as `mpich`."
        ) from error
    if MPI.COMM_WORLD.size < launched_size():
        raise UserError(
            f"{launched_size()} processes were launched, but MPI connects {MPI.COMM_WORLD.size}. "
            "Use the mpiexec of the MPI library that mpi4py loads, or srun --mpi=pmi2."
        )
    import chainermn.nccl

    if on_gpu and not chainermn.nccl._available:
        raise UserError("GPUs talk through NCCL, which is missing. Install the cuda12/13 extra.")
    return chainermn.create_communicator("pure_nccl" if on_gpu else "naive")


def _end_job_on_errors() -> None:
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not _world.is_first:
            time.sleep(2)  # an error that all ranks have is then printed once, by the first
        report(kind, error, trace)
        sys.stderr.flush()
        time.sleep(0.2)  # for the launcher to pass the text on
        _world.abort_at_exit()

    sys.excepthook = hook
