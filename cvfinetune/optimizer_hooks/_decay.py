"""Weight decay that spares biases and normalisation."""

import chainer

from cvfinetune.errors import UserError
from cvfinetune.optimizer_hooks._optimizer import checked_amount, is_trained, rate_name


class GroupedWeightDecay:
    """Decays every trained parameter but biases and those of normalisation layers.

    Under `AdamW` a weight shrinks by its own learning rate times `rate`, as in PyTorch. Under other
    optimizers `rate` times the weight is added to the gradient.

    Args:
        rate: The strength of the decay.
        decay_all: Whether to decay parameters named `b`, `bias`, `gamma` or `beta` too.
        decoupled: True shrinks the weight, and False adds to the gradient, under any optimizer.
        l1: Whether the weight's sign takes the place of the weight.

    Examples:
        >>> layer, hook = chainer.links.Linear(4, 2), GroupedWeightDecay(0.01)
        >>> chainer.optimizers.AdamW().setup(layer).add_hook(hook)
        >>> hook.rate_of(layer.W), hook.rate_of(layer.b)
        (0.01, 0.0)
    """

    name = "GroupedWeightDecay"
    timing = "pre"
    call_for_each_param = False

    def __init__(
        self, rate: float, decay_all: bool = False, decoupled: bool | None = None, l1: bool = False
    ) -> None:
        self.rate = checked_amount("The weight decay", rate)
        self.decay_all = decay_all
        self.decoupled = decoupled
        self.l1 = l1

    def rate_of(self, param: chainer.Parameter) -> float:
        """The decay that this parameter gets: `rate`, or 0 if it is spared."""
        spared = param.name in ("b", "bias", "gamma", "beta") and not self.decay_all
        return 0.0 if spared else self.rate

    def __call__(self, optimizer: chainer.Optimizer) -> None:
        scaled_by = rate_name(optimizer) if self._is_decoupled(optimizer) else None
        for param in optimizer.target.params():
            if is_trained(param) and (rate := self.rate_of(param)):
                hooks = param.update_rule._hookable._pre_update_hooks
                hooks.setdefault(id(self), PendingDecay(self.l1)).due = rate, scaled_by

    def _is_decoupled(self, optimizer: chainer.Optimizer) -> bool:
        if getattr(optimizer.hyperparam, "weight_decay_rate", 0):
            raise UserError(
                "GroupedWeightDecay and the optimizer's weight_decay_rate would both decay the "
                "weights. Leave weight_decay_rate at 0."
            )
        if self.decoupled is None:
            return isinstance(optimizer, chainer.optimizers.AdamW)
        return self.decoupled


class PendingDecay:
    """A hook of one update rule. It runs after all the optimizer's hooks and after unscaling, so
    the gradient is clipped and the rate is final, whatever the order of those hooks.
    """

    due: tuple[float, str | None] = (0.0, None)

    def __init__(self, l1: bool) -> None:
        self._l1 = l1

    def __call__(self, rule: chainer.UpdateRule, param: chainer.Variable) -> None:
        (rate, scaled_by), self.due = self.due, (0.0, None)
        if not rate:
            return
        penalised = param.xp.sign(param.array) if self._l1 else param.array
        if scaled_by and self._l1:
            param.array -= rate * float(getattr(rule.hyperparam, scaled_by)) * penalised
        elif scaled_by:
            param.array *= 1 - rate * float(getattr(rule.hyperparam, scaled_by))
        else:
            decayed = rate * penalised
            decayed += param.grad  # the gradient itself may be read-only, or another's too
            param.grad = decayed
