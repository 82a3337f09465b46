"""Gradient accumulation as 0.12's programs know it."""

import math
from typing import Any

import chainer
from chainer.dataset import convert
from chainer.training.updaters import StandardUpdater


class MiniBatchUpdater(StandardUpdater):
    """Takes one batch in each iteration, and updates once it has seen `update_size` images.

    The batches' gradients are summed, not averaged, which the rates of old programs rely on.
    With an iterator whose batches never straddle epochs, updates don't either.
    """

    def __init__(self, update_size: int = 32, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.update_size = update_size
        self.iteration_counter = 0  # images since the last update

    @property
    def batches_per_update(self) -> int:
        """Schedules count updates, and learn from this how many an epoch has."""
        return max(math.ceil(self.update_size / self.get_iterator("main").batch_size), 1)

    def update_core(self) -> None:
        iterator, optimizer = self.get_iterator("main"), self.get_optimizer("main")
        arrays = convert._call_converter(self.converter, iterator.next(), self.device)
        if not self.iteration_counter:
            optimizer.target.cleargrads()
        loss = (self.loss_func or optimizer.target)(*arrays)
        if getattr(iterator, "is_filler", False):  # it only keeps this rank in step with others
            loss = loss * 0
        loss.backward(loss_scale=optimizer._loss_scale)

        self.iteration_counter += iterator.batch_size
        ends_epoch = hasattr(iterator, "batches_per_epoch") and iterator.is_new_epoch
        if self.iteration_counter >= self.update_size or ends_epoch:
            self.iteration_counter = 0
            optimizer.update()

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        super().serialize(serializer)
        self.iteration_counter = int(serializer("iteration_counter", self.iteration_counter))
        if self.iteration_counter:  # the sums so far
            for path, param in self.get_optimizer("main").target.namedparams():
                if param.array is not None:
                    if param.grad is None:
                        param.grad = param.xp.zeros_like(param.array)
                    serializer["gradients"](path[1:], param.grad)
