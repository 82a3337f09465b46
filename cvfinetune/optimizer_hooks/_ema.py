"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import chainer
import numpy as np

from cvfinetune.optimizer_hooks._optimizer import checked_amount, hooks_of


class EMA:
    """Averages parameters and BatchNorm statistics after each update.

    Update t uses the decay min(decay, t / (t + 9)), so that a short run's average does not stay
    near the starting weights.

    Args:
        decay: The share of the average that an update keeps, from 0 to 1.

    Examples:
        >>> layer, ema = chainer.links.Linear(4, 2), EMA(0.999)
        >>> optimizer = chainer.optimizers.SGD().setup(layer)
        >>> optimizer.add_hook(ema)
        >>> x = np.ones((1, 4), np.float32)
        >>> optimizer.update(lambda: chainer.functions.sum(layer(x)))
        >>> with ema.applied(layer):
        ...     layer(x).shape  # computed with the averages
        (1, 2)
    """

    name = "EMA"
    timing = "post"
    call_for_each_param = False

    def __init__(self, decay: float = 0.999) -> None:
        self.decay = checked_amount("The decay of EMA", decay, most=1)
        self._averages: dict[str, Any] = {}

    def __call__(self, optimizer: chainer.Optimizer) -> None:
        share = self._share(optimizer.t)
        for path, holder, name in float_tensors(optimizer.target):
            current = getattr(holder, name)
            if path not in self._averages:
                self._averages[path] = current.copy()
            # In this form a frozen tensor's average is the tensor, to the bit.
            average = self._averages[path] = _beside(current, self._averages[path])
            change = current - average
            change *= share
            average += change

    @contextlib.contextmanager
    def applied(self, link: chainer.Link) -> Iterator[None]:
        """Put the averages into the optimizer's target for the time of the block."""
        tensors = [entry for entry in float_tensors(link) if entry[0] in self._averages]
        trained = [getattr(holder, name) for _, holder, name in tensors]
        try:
            for (path, holder, name), array in zip(tensors, trained, strict=True):
                setattr(holder, name, _beside(array, self._averages[path]))
            yield
        finally:
            for (_, holder, name), array in zip(tensors, trained, strict=True):
                setattr(holder, name, array)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        paths = str(serializer("paths", "\n".join(self._averages))).splitlines()
        averages = serializer["averages"]
        self._averages = {path: averages(path, self._averages.get(path)) for path in paths}

    def _share(self, t: int) -> float:
        return 1 - min(self.decay, t / (t + 9))


@contextlib.contextmanager
def averaged_weights(optimizer: chainer.Optimizer) -> Iterator[None]:
    """The weights that are validated and saved: the average, if the optimizer keeps one."""
    if settle := getattr(optimizer.update, "settle", None):  # those of a failed step never are
        settle()
    with contextlib.ExitStack() as stack:
        for ema in hooks_of(optimizer, EMA)[:1]:
            stack.enter_context(ema.applied(optimizer.target))
        yield


def float_tensors(target: chainer.Link) -> Iterator[tuple[str, Any, str]]:
    """Each tensor's path, and the object and attribute that hold its array."""
    for path, param in target.namedparams(include_uninit=False):
        yield path, param, "array"
    for path, link in target.namedlinks():
        for name in ("avg_mean", "avg_var"):
            if name in link._persistent and getattr(link, name) is not None:
                yield f"{path.rstrip('/')}/{name}", link, name


def _beside(array: Any, other: Any) -> Any:
    """`other` on the device of `array`: a checkpoint's arrays arrive on the host."""
    if isinstance(array, np.ndarray):
        return other
    return chainer.backend.get_device_from_array(array).send(other)
