"""The finetuners that scripts for cvfinetune 0.12 name."""

from typing import Any

from cvfinetune.finetuner._finetuner import Finetuner


class DefaultFinetuner(Finetuner):
    """What `FinetunerFactory` builds unless it is told otherwise."""


class MPIFinetuner(DefaultFinetuner):
    """Joins the MPI job even where no launcher is seen."""

    def __init__(self, opts: Any, **kwargs: Any) -> None:
        super().__init__(opts, **{**kwargs, "mpi": True})
