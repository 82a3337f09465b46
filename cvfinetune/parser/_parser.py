"""Flags from the options, and options from a config file."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from cvargparse import Arg, ArgFactory, BaseParser

from cvfinetune._text import read_yaml
from cvfinetune.errors import UserError, nearest
from cvfinetune.options._definition import FLAGS, REQUIRED, Options, default_of
from cvfinetune.options._flag import Flag
from cvfinetune.options._own import OWN_FLAGS, own_flags
from cvfinetune.options._values import InferredSize, OneOf
from cvfinetune.parser import _yielding
from cvfinetune.parser._messages import configure_messages


def default_factory(extra_list: Iterable[Arg] = ()) -> ArgFactory:
    """A script's own arguments, as `FineTuneParser` takes them."""
    return ArgFactory(list(extra_list))


class FineTuneParser(BaseParser):
    """A cvargparse parser with a flag for each option, and `--config`.

    A script may define any flag that cvfinetune 0.12 lacked, here or in a parser that has this one
    as a parent. Its definition replaces ours, and the option stays at its default.
    """

    def __init__(self, arglist: Any = (), *args: Any, nologging: bool = False, **kwargs: Any):
        kwargs.setdefault("usage", "%(prog)s data.yml DATASET PARTS -mt MODEL [options]")
        super().__init__([], *args, nologging=True, **kwargs)
        self._configures_messages = not nologging
        self.add_argument("--config", metavar="FILE", help="YAML with any options; flags win")
        for name, flag in FLAGS.items():
            if not (nologging and name in ("logfile", "loglevel")):
                self.add_args([_argument(name, flag)], group_name=flag.group)
        for action in self._actions:
            if action.dest in {"config", *FLAGS} - _yielding.OLD_FLAGS:
                _yielding.mark(action)
        self.add_args(arglist)

    @property
    def _our_flags(self) -> set[str]:
        return {"config", *FLAGS} - own_flags(self._defaults)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Like argparse's, with the values of `--config` in place of the defaults."""
        args = sys.argv[1:] if args is None else list(args)
        if "config" not in self._our_flags:
            return super().parse_known_args(args, namespace)
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config", nargs="?")
        path = finder.parse_known_args(args)[0].config
        config = self._read_config(path) if path else {}

        namespace = namespace or argparse.Namespace()
        vars(namespace).update(config)
        supplied = [action for action in self._actions if action.required and action.dest in config]
        try:
            for action in supplied:
                action.required = False
            parsed, rest = super().parse_known_args(args, namespace)
        finally:
            for action in supplied:
                action.required = True
        if parsed.config != path:
            self.error("write --config in full")
        return parsed, rest

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed = super().parse_args(args, namespace)
        options = Options.of(parsed)
        ours = self._our_flags & vars(parsed).keys() & FLAGS.keys()
        vars(parsed).update({name: getattr(options, name) for name in ours})
        if self._configures_messages:
            configure_messages(options)
        for name in ("input_size", "part_input_size"):
            if isinstance(size := getattr(options, name), str):
                setattr(parsed, name, _inferred_size(options.model_type, size))
        return parsed

    def error(self, message: str) -> NoReturn:
        prefix = "unrecognized arguments: "
        if message.startswith(f"{prefix}--"):
            flag = message.removeprefix(prefix).split()[0]
            message += f". {nearest(flag, self._option_string_actions)}"
        argparse.ArgumentParser.error(self, message)

    def _read_config(self, path: str) -> dict[str, Any]:
        config = read_yaml(path) or {}
        if not isinstance(config, dict):
            raise UserError(f"{path} must map option names to values, such as `epochs: 5`.")
        actions = {a.dest: a for a in self._actions if a.dest not in ("help", "config")}
        values = {}
        config.pop(OWN_FLAGS, None)  # from args.yml; this parser knows its own
        for name, value in config.items():
            if name not in actions:
                raise UserError(f"{path}: there is no option {name!r}. {nearest(name, actions)}")
            convert = actions[name].type
            try:
                if value is not None and name in self._our_flags:
                    values[name] = FLAGS[name].value_of(value)
                elif value is not None:
                    is_text = isinstance(value, str) and callable(convert)
                    values[name] = convert(value) if is_text else value
            except ValueError as error:
                raise UserError(f"{path}: {name}: {error}") from None
        return values


def _argument(name: str, flag: Flag) -> Arg:
    default = default_of(name)
    shown = " ".join(map(str, default)) if isinstance(default, list) else default
    has_default = not (flag.is_switch or shown in (None, ""))
    details = {"default": default, "help": flag.help + f" (default: {shown})" * has_default}
    if flag.positional:
        return Arg(name, **details)
    names = [f"--{name}", *filter(None, [flag.short])]
    if flag.is_switch:
        return Arg(*names, action="store_true", **details)

    def read(text: str) -> Any:
        try:
            return text if text == flag.bare else flag.read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    if flag.bare is not None:
        details |= {"nargs": "?", "const": flag.bare}
    elif flag.many:
        details["nargs"] = flag.many
    choices = "{" + ",".join(flag.read.choices) + "}" if isinstance(flag.read, OneOf) else None
    metavar = flag.metavar or choices or name.split("_")[-1].upper()
    return Arg(*names, type=read, metavar=metavar, required=name in REQUIRED, **details)


def _inferred_size(model_type: str, size: str) -> int:
    from cvfinetune.models import ModelFactory  # late, so that --help needs no Chainer

    normal, big = ModelFactory.get_class(model_type).input_sizes
    return big if size == "infer_big" else InferredSize(normal)
