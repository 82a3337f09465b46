"""What a test sees of the device's work, and the mode in which that work is only counted."""

import contextlib

_traces = []
is_dry = False


class Trace:
    def __init__(self):
        self.launches = []  # kernels, copies on the device, memsets, library calls, and "graph"
        self.replayed = []  # the launches inside those graphs
        self.waits = []  # synchronisations and blocking copies
        self.library_calls = []  # (name, arguments) for cuDNN's and cuBLASLt's stand-ins


@contextlib.contextmanager
def trace():
    """Lists what the device is asked to do. Work that a graph captures counts once it replays."""
    _traces.append(seen := Trace())
    try:
        yield seen
    finally:
        _traces.remove(seen)


def note(kind, *entries):
    for seen in _traces:
        getattr(seen, kind).extend(entries)


@contextlib.contextmanager
def dry():
    """Nothing is compiled or computed, memory is not touched, and the host reads zeros."""
    global is_dry  # noqa: PLW0603
    before, is_dry = is_dry, True
    try:
        yield
    finally:
        is_dry = before
