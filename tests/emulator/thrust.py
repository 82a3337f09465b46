"""Stands in for CuPy's sorting, which is along the last axis and stable."""

import numpy as np

from tests.emulator import arrays, streams


def sort(dtype, data, keys, shape, descending=False):
    values = arrays.at(data, dtype, shape)
    _submit(lambda: np.copyto(values, np.take_along_axis(values, _order(values, descending), -1)))


def argsort(dtype, indices, data, keys, shape, descending=False):
    values, order = arrays.at(data, dtype, shape), arrays.at(indices, np.intp, shape)
    _submit(lambda: np.copyto(order, _order(values, descending)))


def _order(values, descending):
    if descending:  # equal values keep their order, and NaN stays last
        values = -values if values.dtype.kind == "f" else ~values
    return values.argsort(kind="stable")


def _submit(work):
    stream = streams.current()
    streams.submit("thrustSort", stream, work)
    streams.wait("thrustSort", stream)  # Thrust's algorithms return when they are done
