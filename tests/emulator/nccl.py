"""Stands in for CuPy's binding of NCCL, over MPI. A communicator spans all ranks."""

import numpy as np

from tests.emulator import arrays, streams

NCCL_SUM = 0
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64 = 6, 7, 8
NCCL_FLOAT = NCCL_FLOAT32
_DTYPES = {NCCL_FLOAT16: "float16", NCCL_FLOAT32: "float32", NCCL_FLOAT64: "float64"}


class NcclError(RuntimeError):
    pass


def get_version():
    return 23000


get_build_version = get_version


def get_unique_id():
    return bytes(128)


class NcclCommunicator:
    def __init__(self, size, unique_id, rank):
        from mpi4py import MPI

        if (size, rank) != (MPI.COMM_WORLD.size, MPI.COMM_WORLD.rank):
            raise NcclError("The emulator's communicators span all ranks, in MPI's order.")
        self._ranks = MPI.COMM_WORLD.Dup()

    def destroy(self):
        self._ranks.Free()

    def allReduce(self, source, target, count, kind, operation, stream):
        if operation != NCCL_SUM:
            raise NcclError("The emulator only sums.")
        ours, total = (arrays.at(address, _DTYPES[kind], [count]) for address in (source, target))

        @arrays.quietly
        def work():  # MPI cannot add float16
            parts = np.empty((self._ranks.size, count), ours.dtype)
            self._ranks.Allgather(ours.view(np.uint8), parts.view(np.uint8))
            parts.sum(axis=0, out=total)

        streams.submit("ncclAllReduce", stream, work)

    def bcast(self, address, count, kind, root, stream):
        data = arrays.at(address, _DTYPES[kind], [count]).view(np.uint8)
        streams.submit("ncclBcast", stream, lambda: self._ranks.Bcast(data, root))
