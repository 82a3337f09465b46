"""A limit on the gradients' global norm."""

import chainer
import numpy as np

from cvfinetune.optimizer_hooks._optimizer import checked_amount, is_trained


class GradientClipping:
    """Scales the gradients down to a global L2 norm of at most `threshold`.

    Unlike Chainer's hook, it leaves frozen parameters out and sees through a loss scale.

    Args:
        threshold: The largest norm, of all trained parameters' gradients together.

    Examples:
        >>> optimizer = chainer.optimizers.SGD().setup(chainer.links.Linear(4, 2))
        >>> optimizer.add_hook(GradientClipping(1.0))
    """

    name = "GradientClipping"
    timing = "pre"
    call_for_each_param = False

    def __init__(self, threshold: float) -> None:
        self.threshold = checked_amount("The clipping threshold", threshold)

    def __call__(self, optimizer: chainer.Optimizer) -> None:
        params = [param for param in optimizer.target.params() if is_trained(param)]
        if not params:
            return
        xp = params[0].xp
        squares = xp.zeros((), np.float64)
        for param in params:
            wide = np.promote_types(param.dtype, np.float32)
            squares += xp.square(param.grad, dtype=wide).sum() / (param._loss_scale or 1) ** 2
        norm = float(xp.sqrt(squares))
        if norm > self.threshold:
            for param in params:
                param.grad = param.grad * (self.threshold / norm)  # it may be read-only
