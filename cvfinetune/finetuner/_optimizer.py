"""The adapters, the optimizer and the hooks that the options name."""

from typing import Any

import chainer
from chainer import optimizers

from cvfinetune import optimizer_hooks as hooks
from cvfinetune.models import add_adapters
from cvfinetune.optimizer_hooks import rate_name
from cvfinetune.options import Options
from cvfinetune.training.extensions import attribute

_CLASSES = {
    "sgd": optimizers.MomentumSGD,
    "rmsprop": optimizers.RMSprop,
    "adam": optimizers.Adam,
    "adamw": optimizers.AdamW,
}
_OLD_EPS = {"adam": 1e-2, "rmsprop": 1e-2}  # results of 0.12 depend on it


def adapt(clf: chainer.Link, options: Options) -> None:
    """What --freeze names gets no adapter, so that runs of any seed share its cached output."""
    if options.lora:
        frozen = [keyword for keyword in options.freeze if keyword != "backbone"]
        add_adapters(clf, options.lora, options.lora_targets, spare=frozen)


def new_optimizer(
    options: Options, optimizer_cls: Any, kwargs: dict[str, Any]
) -> chainer.Optimizer:
    eps = options.eps
    if optimizer_cls is None:
        optimizer_cls = optimizers.NesterovAG if options.nesterov else _CLASSES[options.optimizer]
        eps = eps or _OLD_EPS.get(options.optimizer)
    optimizer = optimizer_cls(**kwargs)
    if rate_name(optimizer) not in kwargs or options.given("learning_rate"):
        setattr(optimizer.hyperparam, rate_name(optimizer), options.learning_rate)
    if options.changed("momentum"):
        setattr(optimizer.hyperparam, attribute(optimizer, "momentum"), options.momentum)
    if eps and "eps" not in kwargs:
        optimizer.hyperparam.eps = eps
    return optimizer


def new_hooks(options: Options) -> list[Any]:
    wanted: list[Any] = []
    if options.finetune_keywords:
        wanted.append(hooks.FinetuneLR(options.keyword_factors))
    if options.layer_decay != 1:
        wanted.append(hooks.LayerDecay(options.layer_decay))
    if options.grad_clip:
        wanted.append(hooks.GradientClipping(options.grad_clip))
    if options.decay:
        wanted.append(
            hooks.GroupedWeightDecay(options.decay, options.decay_all, l1=options.l1_loss)
        )
    if options.ema:
        wanted.append(hooks.EMA(options.ema))
    return wanted
