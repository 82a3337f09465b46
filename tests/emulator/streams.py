"""Streams, events and graphs: all work goes through `submit`, and all waiting through `wait`.

Work is done at once, unless a graph captures it or the device lags. In every case it is done in
the order in which it was submitted, whatever its stream.
"""

import collections
import contextlib
import itertools
import time
import types

from cupy_backends.cuda.api import runtime

from tests.emulator import errors, observation
from tests.emulator.errors import CUDARuntimeError

LEGACY = 0
_handles = itertools.count(16)  # CUDA reserves the first few
_positions = itertools.count(1)


class _Stream:
    def __init__(self, flags=0, priority=0):
        self.flags, self.priority = flags, priority
        self.submitted = self.awaited = 0  # positions in the order of all work
        self.capture = None


class _Event:
    def __init__(self, flags=0):
        self.flags = flags
        self.stream = self.capture = self.time = None
        self.position = 0


class _Capture:
    def __init__(self, mode):
        self.mode, self.is_valid = mode, True
        self.work = []  # as (name, function)


_device = types.SimpleNamespace(is_lagging=False, has_just_copied=False)
_backlog = collections.deque()  # as (position, function)
_capturing = set()
_streams = {LEGACY: _Stream(), runtime.streamPerThread: _Stream()}
_streams[runtime.streamLegacy] = _streams[LEGACY]
_events, _graphs = {}, {}


def current():
    import cupy  # not before its calls into CUDA are replaced

    return cupy.cuda.get_current_stream().ptr


def submit(name, handle, work):
    """Work without a name is no launch. `work` must hold its arguments by value."""
    stream = _usable(handle)
    if stream.capture:
        stream.capture.work.append((name, _nothing if observation.is_dry else work))
        return
    if name:
        observation.note("launches", name)
    _enqueue(stream, _nothing if observation.is_dry else work)


def submit_always(handle, work):
    """Like a nameless `submit`, but also done in a dry run."""
    stream = _usable(handle)
    if stream.capture:
        stream.capture.work.append((None, work))
    else:
        _enqueue(stream, work)


def when_idle(function):
    if _backlog:
        _backlog.append((next(_positions), function))
    else:
        function()


def is_deferred(handle):
    """Whether work that is submitted now would be done later."""
    return _device.is_lagging or _usable(handle).capture is not None


def wait(name, handle):
    stream = _uncaptured(handle)
    observation.note("waits", name)
    _catch_up(stream, stream.submitted)


def wait_for_copy(name, handle):
    wait(name, handle)
    _device.has_just_copied = True


def forbid_in_strict_capture():
    for stream in list(_capturing):
        if stream.capture.mode != runtime.streamCaptureModeRelaxed:
            _invalidate(stream.capture, errors.CAPTURE_UNSUPPORTED)


@contextlib.contextmanager
def lagging():
    before, _device.is_lagging = _device.is_lagging, True
    try:
        yield
    finally:
        _device.is_lagging = before
        _catch_up_all()


def _nothing():
    pass


def _enqueue(stream, work):
    _device.has_just_copied = False
    stream.submitted = next(_positions)
    if _device.is_lagging:
        _backlog.append((stream.submitted, work))
    else:
        stream.awaited = stream.submitted
        work()


def _catch_up(stream, position):
    stream.awaited = max(stream.awaited, position)
    while _backlog and _backlog[0][0] <= position:
        _do_oldest()


def _do_oldest():
    try:  # it stays in the backlog meanwhile, so that memory that is freed now outlasts it
        _backlog[0][1]()
    finally:
        _backlog.popleft()


def _catch_up_all():
    for stream in list(_streams.values()):
        stream.awaited = stream.submitted
    while _backlog:
        _do_oldest()


def _invalidate(capture, status):
    capture.is_valid = False
    raise CUDARuntimeError(status)


def _find(table, handle):
    if handle not in table:
        raise CUDARuntimeError(errors.INVALID_HANDLE)
    return table[handle]


def _add(table, item):
    table[handle := next(_handles)] = item
    return handle


def _blocking_captures(stream):
    """The legacy stream waits for every blocking stream, which it cannot while one captures."""
    if stream is not _streams[LEGACY]:
        return []
    return [s.capture for s in _capturing if not s.flags & runtime.streamNonBlocking]


def _usable(handle):
    stream = _find(_streams, handle)
    if _capturing:
        for capture in _blocking_captures(stream):
            _invalidate(capture, errors.CAPTURE_IMPLICIT)
        if stream.capture and not stream.capture.is_valid:
            raise CUDARuntimeError(errors.CAPTURE_INVALIDATED)
    return stream


def _uncaptured(handle):
    stream = _usable(handle)
    if stream.capture:
        _invalidate(stream.capture, errors.CAPTURE_UNSUPPORTED)
    return stream


def _synchronize_device():
    for stream in list(_capturing):
        _invalidate(stream.capture, errors.CAPTURE_UNSUPPORTED)
    observation.note("waits", "deviceSynchronize")
    _catch_up_all()


def _synchronize_stream(handle):
    # ndarray.get() copies and then synchronises, which is one wait.
    if _device.has_just_copied and not _query_stream(handle):
        _device.has_just_copied = False
    else:
        wait("streamSynchronize", handle)


def _query_stream(handle):
    stream = _uncaptured(handle)
    return errors.NOT_READY if stream.awaited < stream.submitted else 0


def _record(event_handle, handle):
    event, stream = _find(_events, event_handle), _usable(handle)
    event.capture = stream.capture
    if not stream.capture:
        _enqueue(stream, lambda: setattr(event, "time", time.perf_counter()))
        event.stream, event.position = stream, stream.submitted


def _uncaptured_event(handle):
    event = _find(_events, handle)
    if event.capture:
        _invalidate(event.capture, errors.CAPTURED_EVENT)
    return event


def _query_event(handle):
    event = _uncaptured_event(handle)
    return errors.NOT_READY if event.stream and event.stream.awaited < event.position else 0


def _synchronize_event(handle):
    event = _uncaptured_event(handle)
    observation.note("waits", "eventSynchronize")
    if event.stream:
        _catch_up(event.stream, event.position)


def _milliseconds_between(*handles):
    if any(map(_query_event, handles)):
        raise CUDARuntimeError(errors.NOT_READY)
    start, end = events = [_events[handle] for handle in handles]
    if any(event.time is None or event.flags & runtime.eventDisableTiming for event in events):
        raise CUDARuntimeError(errors.INVALID_HANDLE)
    return (end.time - start.time) * 1000


def _wait_for_event(handle, event_handle, flags=0):
    stream, event = _usable(handle), _find(_events, event_handle)
    if event.capture and any(other.capture is event.capture for other in _capturing):
        stream.capture = event.capture
        _capturing.add(stream)
    elif stream.capture and event.stream:
        _invalidate(stream.capture, errors.CAPTURE_ISOLATION)


def _begin_capture(handle, mode=runtime.streamCaptureModeRelaxed):
    stream = _find(_streams, handle)
    if stream.capture:
        raise CUDARuntimeError(errors.ILLEGAL_STATE)
    stream.capture = _Capture(mode)
    _capturing.add(stream)


def _end_capture(handle):
    if not (capture := _find(_streams, handle).capture):
        raise CUDARuntimeError(errors.ILLEGAL_STATE)
    for stream in [stream for stream in _capturing if stream.capture is capture]:
        stream.capture = None
        _capturing.remove(stream)
    if not capture.is_valid:
        raise CUDARuntimeError(errors.CAPTURE_INVALIDATED)
    return _add(_graphs, capture.work)


def is_capturing(handle):
    stream = _find(_streams, handle)
    if _blocking_captures(stream):
        raise CUDARuntimeError(errors.CAPTURE_IMPLICIT)
    if stream.capture and not stream.capture.is_valid:
        raise RuntimeError(
            "the stream was capturing, but an error has invalidated the capture sequence"
        )
    return stream.capture is not None


def _launch_graph(graph, handle):
    work = _find(_graphs, graph)
    _uncaptured(handle)
    observation.note("replayed", *(name for name, _ in work if name))

    def replay():
        for _, function in work:
            function()

    submit("graph", handle, replay)


API = {
    "deviceSynchronize": _synchronize_device,
    "streamCreate": lambda: _add(_streams, _Stream()),
    "streamCreateWithFlags": lambda flags: _add(_streams, _Stream(flags)),
    "streamCreateWithPriority": lambda flags, priority: _add(_streams, _Stream(flags, priority)),
    "streamDestroy": lambda handle: _streams.pop(handle, None),
    "streamGetFlags": lambda handle: _find(_streams, handle).flags,
    "streamGetPriority": lambda handle: _find(_streams, handle).priority,
    "streamSynchronize": _synchronize_stream,
    "streamQuery": _query_stream,
    "streamWaitEvent": _wait_for_event,
    "streamBeginCapture": _begin_capture,
    "streamEndCapture": _end_capture,
    "streamIsCapturing": is_capturing,
    "eventCreate": lambda: _add(_events, _Event()),
    "eventCreateWithFlags": lambda flags: _add(_events, _Event(flags)),
    "eventDestroy": lambda handle: _events.pop(handle, None),
    "eventRecord": _record,
    "eventQuery": _query_event,
    "eventSynchronize": _synchronize_event,
    "eventElapsedTime": _milliseconds_between,
    "graphInstantiate": lambda graph: _add(_graphs, _find(_graphs, graph)),
    "graphUpload": lambda graph, handle: _find(_graphs, graph),
    "graphLaunch": _launch_graph,
    "graphDestroy": lambda graph: _graphs.pop(graph, None),
    "graphExecDestroy": lambda graph: _graphs.pop(graph, None),
}
