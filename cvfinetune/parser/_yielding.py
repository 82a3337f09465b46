"""Flags that 0.12 lacked give way to a script's own of the same name.

A parser with ours as a parent takes the actions and nothing else, so the rule has to sit in
argparse itself. It changes nothing for a parser that has no marked action.
"""

import argparse
import copy
from typing import Any

from cvfinetune.options._own import OWN_FLAGS, own_flags

# fmt: off
OLD_FLAGS = frozenset({
    "data", "dataset", "parts", "logfile", "loglevel", "gpu", "label_shift", "swap_channels",
    "n_jobs", "model_type", "pretrained_on", "input_size", "part_input_size", "prepare_type",
    "pooling", "load", "weights", "headless", "load_strict", "load_path", "warm_up", "optimizer",
    "cosine_schedule", "l1_loss", "from_scratch", "label_smoothing", "only_head", "seed",
    "batch_size", "epochs", "debug", "learning_rate", "lr_shift", "lr_decrease_rate", "lr_target",
    "decay", "augmentations", "center_crop_on_val", "brightness_jitter", "contrast_jitter",
    "saturation_jitter", "only_eval", "init_eval", "no_progress", "no_snapshot", "output",
})
# fmt: on
_MARK = "_cvfinetune_yields"
_add_action = argparse._ActionsContainer._add_action


def mark(action: argparse.Action) -> None:
    setattr(action, _MARK, True)


def is_marked(action: argparse.Action) -> bool:
    return getattr(action, _MARK, False)


def _add_or_yield(container: Any, action: argparse.Action) -> argparse.Action:
    if is_marked(action):
        action = copy.copy(action)  # so that it can leave one parser and stay in a sibling
    for other in list(container._actions):
        shares_flag = set(action.option_strings) & set(other.option_strings)
        if is_marked(action) == is_marked(other) or not (shares_flag or action.dest == other.dest):
            continue
        ours = action if is_marked(action) else other
        container._defaults[OWN_FLAGS] = sorted(own_flags(container._defaults) | {ours.dest})
        if ours is action:
            action.help = argparse.SUPPRESS
            return action
        other.container._remove_action(other)
        for flag in other.option_strings:
            del container._option_string_actions[flag]
    return _add_action(container, action)


argparse._ActionsContainer._add_action = _add_or_yield  # type: ignore[method-assign, assignment]
