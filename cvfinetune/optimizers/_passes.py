"""The forward and backward passes over one update's images."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import chainer
import chainer.links as L

from cvfinetune import kernels
from cvfinetune._ranks import world
from cvfinetune.optimizers._metrics import Means, observed

LOSS = "\0loss"  # travels with the metrics, under a name that nobody reports


@dataclass(frozen=True)
class Passes:
    """How a batch goes through the model. Equal ones launch the same kernels.

    Attributes:
        counts: False for a batch that only keeps this rank in step with the others.
        share: An image's weight in this rank's gradient.
    """

    n_images: int
    batch_size: int
    counts: bool
    share: float

    def run(
        self,
        optimizer: chainer.Optimizer,
        lossfun: Callable[..., Any],
        args: Any,
        kwargs: Any,
        scale: Any,
        after_each: Callable[[bool], None] = lambda has_earlier: None,
    ) -> tuple[Means, dict[str, Any]]:
        """Returns the means of the reported numbers and of LOSS, and all that was last reported."""
        for param in optimizer.target.params():
            if param.requires_grad:  # frozen ones keep the zeros that Chainer would make anew
                param.cleargrad()
        means, n_images = Means(numbers_only=True), self.n_images  # the log sums the others
        for start in range(0, n_images, self.batch_size):
            part = range(n_images)[start:][: self.batch_size]
            part_args = [_cut(value, part, n_images) for value in args]
            part_kwargs = {key: _cut(value, part, n_images) for key, value in kwargs.items()}
            weight = len(part) * self.counts
            with observed() as observation, _statistics_for(len(part), optimizer.target):
                loss = lossfun(*part_args, **part_kwargs)
                means.add({**observation, LOSS: loss.array.sum()}, weight)
                (loss * (weight * (self.share * scale))).backward(loss_scale=optimizer._loss_scale)
            del loss
            after_each(start > 0)
        return means, observation


def count_images(args: Any, kwargs: Any) -> int:
    return next((len(a) for a in (*args, *kwargs.values()) if _is_batch(a)), 1)


def exchange(optimizer: chainer.Optimizer, gradients: Sequence[Any]) -> None:
    """Averages dense gradients over the ranks, in place."""
    ranks = world()
    if optimizer.t == 0:  # only now, since a link may draw its weights at its first call
        ranks.share_weights(optimizer.target)
    # With the statistics in every exchange, ranks are equal whenever one of them saves.
    statistics = [a for n in _live_norms(optimizer.target) for a in (n.avg_mean, n.avg_var)]
    ranks.average([*gradients, *statistics])


def _live_norms(link: chainer.Link) -> list[chainer.Link]:
    norms = (child for child in link.links() if isinstance(child, L.BatchNormalization))
    return [norm for norm in norms if not kernels.statistics_frozen(norm)]


def _is_batch(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0 or isinstance(value, list)


def _cut(value: Any, part: range, n_images: int) -> Any:
    return value[part.start : part.stop] if _is_batch(value) and len(value) == n_images else value


@contextlib.contextmanager
def _statistics_for(n_images: int, link: chainer.Link) -> Iterator[None]:
    """One image has no batch statistics to speak of, so it is normalised by the running ones."""
    norms = _live_norms(link) if n_images == 1 else []
    try:
        for norm in norms:
            kernels.freeze_statistics(norm)
        yield
    finally:
        for norm in norms:
            kernels.freeze_statistics(norm, False)
