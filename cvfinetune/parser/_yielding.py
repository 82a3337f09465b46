"""Flags that 0.12 lacked give way to a script's own of the same name.

A parser with ours as a parent takes the actions and nothing else, so the rule has to sit in
argparse itself. It changes nothing for a parser that has no marked action.
"""

import argparse
import copy
from collections.abc import Iterable
from typing import Any

from cvfinetune.options import OWN_FLAGS, own_flags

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
_call_subparser = argparse._SubParsersAction.__call__


def let_yield(actions: Iterable[argparse.Action]) -> None:
    """Mark those that 0.12 lacked. Only from here on is argparse wrapped."""
    for action in actions:
        setattr(action, _MARK, action.dest not in OLD_FLAGS)
    argparse._ActionsContainer._add_action = _add_or_yield  # type: ignore[method-assign, assignment]
    argparse._SubParsersAction.__call__ = _run_subcommand  # type: ignore[method-assign, assignment]


def is_marked(action: argparse.Action) -> bool:
    return getattr(action, _MARK, False)


def _clash(one: argparse.Action, other: argparse.Action) -> bool:
    shares_flag = set(one.option_strings) & set(other.option_strings)
    return bool(shares_flag) or one.dest == other.dest


def _note_as_own(container: Any, name: str) -> None:
    container._defaults[OWN_FLAGS] = sorted(own_flags(container._defaults) | {name})


def _make_room(container: Any, theirs: argparse.Action) -> None:
    for ours in [a for a in container._actions if is_marked(a) and _clash(a, theirs)]:
        _note_as_own(container, ours.dest)
        ours.container._remove_action(ours)
        for flag in ours.option_strings:
            del container._option_string_actions[flag]


def _add_or_yield(container: Any, action: argparse.Action) -> argparse.Action:
    if not is_marked(action):
        _make_room(container, action)
        return _add_action(container, action)
    action = copy.copy(action)  # so that it can leave one parser and stay in a sibling
    if any(not is_marked(other) and _clash(action, other) for other in container._actions):
        _note_as_own(container, action.dest)
        action.help = argparse.SUPPRESS  # its group lists it all the same
        return action
    return _add_action(container, action)


def _run_subcommand(commands: Any, parser: Any, *args: Any, **kwargs: Any) -> None:
    """A subcommand's defaults would overwrite what the parser above it has read."""
    for subparser in commands.choices.values():
        for action in parser._actions:
            if not is_marked(action):
                _make_room(subparser, action)
    _call_subparser(commands, parser, *args, **kwargs)
