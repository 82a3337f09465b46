"""Stands in for CuPy's sorting, which is along the last axis and stable."""

import numpy as np

from tests.emulator import arrays, streams


def sort(dtype, data, keys, shape):
    values = arrays.at(data, dtype, shape)
    _submit(lambda: values.sort(kind="stable"))


def argsort(dtype, indices, data, keys, shape):
    values, order = arrays.at(data, dtype, shape), arrays.at(indices, np.intp, shape)
    _submit(lambda: np.copyto(order, values.argsort(kind="stable")))


def _submit(work):
    stream = streams.current()
    streams.submit("thrustSort", stream, work)
    streams.wait("thrustSort", stream)  # Thrust's algorithms return when they are done
