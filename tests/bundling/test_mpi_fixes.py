"""The fixes to ChainerMN, on two real ranks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

# Importing mpi4py.MPI starts MPI, so all of this stays out of the test process.
RANK_SCRIPT = """
import json, sys, types
import numpy as np
from mpi4py import MPI

del MPI._typedict
import chainer, chainermn
from chainermn.communicators._memory_utility import unpack_params

def plain(result):
    if isinstance(result, tuple):
        return [plain(part) for part in result]
    return result if result is None else [result.dtype.name, result.tolist()]

comm = chainermn.create_communicator("naive")
results = {}
for dtype in ["float16", "float32", "float64", "int32", "int64"]:
    x = (np.arange(301) + comm.rank).astype(dtype)
    results[dtype] = plain((comm.gather(x, root=1), comm.allgather(x), comm.allreduce(x)))

weight = chainer.Parameter(np.zeros(2, "float16"))
buffer = types.SimpleNamespace(to_device=lambda target, *where: target.fill(1.5))
unpack_params([weight], "data", buffer, np.float32, zero_fill=False)
results["unpacked"] = plain(weight.array)

with open(f"{comm.rank}.json", "w") as file:
    json.dump(results, file)
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    if not mpiexec.exists():
        pytest.skip("needs the mpich package")
    folder = tmp_path_factory.mktemp("ranks")
    command = [mpiexec, "-n", "2", sys.executable, "-c", RANK_SCRIPT]
    subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, timeout=120, check=True)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def check_collectives(ranks, dtype):
    parts = [[dtype, list(range(rank, rank + 301))] for rank in range(2)]
    total = [dtype, list(range(1, 603, 2))]
    assert ranks[0][dtype] == [None, parts, total]
    assert ranks[1][dtype] == [parts, parts, total]


def test_float16_collectives(ranks):
    check_collectives(ranks, "float16")


def test_mpi_types(ranks):
    for dtype in ["float32", "float64", "int32", "int64"]:
        check_collectives(ranks, dtype)


def test_unpacking_cast(ranks):
    assert ranks[0]["unpacked"] == ["float16", [1.5, 1.5]]
