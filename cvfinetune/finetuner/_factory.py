"""Picks the finetuner's class, and calls it."""

from typing import Any

from cvfinetune._ranks import launched_size, world
from cvfinetune.errors import UserError
from cvfinetune.finetuner._default import DefaultFinetuner, MPIFinetuner
from cvfinetune.finetuner._finetuner import Finetuner


class FinetunerFactory:
    """`factory(opts, **kwargs)` builds `default`, or `mpi_tuner` in an MPI job.

    A job under `mpiexec` is distributed whatever `mpi` says, since its processes would otherwise
    train apart into one folder. Further keywords go to the finetuner.
    """

    def __init__(
        self,
        *,
        default: type[Finetuner] = DefaultFinetuner,
        mpi_tuner: type[Finetuner] | None = None,
        mpi: bool = False,
        **kwargs: Any,
    ) -> None:
        self._default = default
        self._mpi_tuner = mpi_tuner or (MPIFinetuner if default is DefaultFinetuner else default)
        self._mpi = mpi
        self._kwargs = kwargs

    def __call__(self, opts: Any, **kwargs: Any) -> Finetuner:
        kwargs = self._kwargs | kwargs
        # Scripts for 0.12 have to switch Sacred off. Here it is off already.
        if not kwargs.pop("no_sacred", True):
            raise UserError("no_sacred=False: this release has no Sacred tracker.")
        if self._mpi or getattr(opts, "mpi", False) or launched_size() > 1:
            return self._mpi_tuner(opts, **{"mpi": True, **kwargs})
        return self._default(opts, **kwargs)

    def get(self, key: str, default: Any = None) -> Any:
        """A keyword for the finetuner. "comm" is the communicator once an MPI finetuner exists."""
        return {"comm": world().comm, **self._kwargs}.get(key) or default
