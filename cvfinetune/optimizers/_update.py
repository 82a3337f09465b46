"""One update of an optimizer, from a batch of any size."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import chainer
import chainer.links as L
import numpy as np

from cvfinetune import kernels
from cvfinetune._ranks import world
from cvfinetune._seeding import Stream, generator, seed_globals
from cvfinetune.errors import UserError
from cvfinetune.optimizer_hooks._optimizer import is_trained
from cvfinetune.optimizers._metrics import Means, observed
from cvfinetune.optimizers._mixing import Mixing
from cvfinetune.optimizers._scaling import LossScale

_LOSS = "\0loss"  # travels with the metrics, under a name that nobody reports


class Update:
    """Stands in for an optimizer's `update`, so that its features work under any updater:

        optimizer.update = Update(optimizer, batch_size=16, seed=0)

    A batch is one update's images. It is mixed, passed through the model `batch_size` images at a
    time, and its gradients and metrics are averaged over all images of all ranks. What the model
    draws, as dropout does, is a function of (seed, step, rank).

    `is_filler` tells whether this rank's batch only keeps it in step with the others.
    """

    def __init__(
        self,
        optimizer: chainer.Optimizer,
        *,
        batch_size: int | None = None,
        seed: int | None = None,
        mixing: Mixing | None = None,
        loss_scale: LossScale | None = None,
        is_filler: Callable[[], bool] = lambda: False,
    ) -> None:
        self._optimizer = optimizer
        self._apply_gradients = optimizer.update
        self._batch_size = batch_size
        self._seed = int(np.random.randint(2**31)) if seed is None else seed
        self._mixing = mixing
        self._is_filler = is_filler
        self.loss_scale = loss_scale
        self.images = 1  # in the last update, over all ranks

    def __call__(
        self, lossfun: Callable[..., Any] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        target, ranks = self._optimizer.target, world()
        if lossfun is not None:
            self._compute_gradients(lossfun, args, kwargs)
        elif self._mixing or self.loss_scale:
            raise UserError(
                "This updater computes the gradients itself, so --mixup, --cutmix and "
                "--precision mixed cannot act. Let it call optimizer.update(loss_func, *arrays)."
            )
        if self._optimizer.t == 0:  # only now, since a link may draw its weights at its first call
            ranks.share_weights(target)
        if ranks.size > 1 or self.loss_scale:
            self._optimizer.reallocate_cleared_grads()
            gradients = [_dense_gradient(param) for param in target.params() if is_trained(param)]
            # With the statistics in every exchange, ranks are equal whenever one of them saves.
            statistics = [a for n in _live_norms(target) for a in (n.avg_mean, n.avg_var)]
            ranks.average(gradients + statistics)
            if self.loss_scale and not self.loss_scale.unscale(gradients):
                if self.loss_scale.value < 2**-10:
                    raise diverged("A gradient", math.nan, self._optimizer.t + 1)
                self._optimizer.t += 1  # the update is skipped, but schedules go on
                return
        self._apply_gradients()

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self._seed = int(serializer("seed", self._seed))
        if self.loss_scale:
            self.loss_scale.serialize(serializer["loss_scale"])

    def _compute_gradients(self, lossfun: Callable[..., Any], args: Any, kwargs: Any) -> None:
        optimizer, ranks = self._optimizer, world()
        position = optimizer.t, ranks.rank
        seed_globals(self._seed, Stream.STEP, *position)
        if optimizer.target.xp is not np:
            optimizer.target.xp.random.seed(int(np.random.randint(2**31)))
        if self._mixing:
            if len(args) != 2 or kwargs:
                raise UserError("--mixup and --cutmix need examples that are (image, label).")
            args = self._mixing(args[0], args[1], generator(self._seed, Stream.MIXING, *position))

        n_images = next((len(a) for a in (*args, *kwargs.values()) if _is_batch(a)), 1)
        counts = not self._is_filler()
        self.images = sum(ranks.gather(n_images * counts))
        scale = ranks.size / self.images * (self.loss_scale.value if self.loss_scale else 1)
        for param in optimizer.target.params():
            if param.requires_grad:  # frozen ones keep the zeros that Chainer would make anew
                param.cleargrad()

        means = Means(numbers_only=True)  # the others are left for the log to sum
        for start in range(0, n_images, self._batch_size or n_images):
            part = range(n_images)[start:][: self._batch_size]
            part_args = [_cut(value, part, n_images) for value in args]
            part_kwargs = {key: _cut(value, part, n_images) for key, value in kwargs.items()}
            with observed() as observation, _statistics_for(len(part), optimizer.target):
                loss = lossfun(*part_args, **part_kwargs)
                means.add({**observation, _LOSS: loss.array.sum()}, len(part) * counts)
                (loss * (len(part) * counts * scale)).backward(loss_scale=optimizer._loss_scale)
            del loss

        metrics = means.result(ranks)
        if not math.isfinite(mean_loss := metrics.pop(_LOSS)):
            raise diverged("The loss", mean_loss, optimizer.t + 1)
        chainer.report({**observation, **metrics})


class Diverged(UserError):
    """Training has left the finite numbers."""


def diverged(what: str, value: float, step: int) -> Diverged:
    value_text = "NaN" if math.isnan(value) else value
    return Diverged(
        f"{what} became {value_text} at step {step}. Try a lower --learning_rate, or --grad_clip. "
        "The last good checkpoint stays."
    )


def _dense_gradient(param: chainer.Parameter) -> Any:
    """The gradient as an array of its own, to change in place, laid out alike on all ranks."""
    param.grad = param.grad.copy(order="C")
    return param.grad


def _is_batch(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0 or isinstance(value, list)


def _cut(value: Any, part: range, n_images: int) -> Any:
    return value[part.start : part.stop] if _is_batch(value) and len(value) == n_images else value


def _live_norms(link: chainer.Link) -> list[chainer.Link]:
    norms = (child for child in link.links() if isinstance(child, L.BatchNormalization))
    return [norm for norm in norms if not kernels.statistics_frozen(norm)]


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
