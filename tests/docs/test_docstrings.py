"""The API reference is made from docstrings: each public name has one, and their examples run."""

import doctest
import importlib
import inspect
import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): text
    for path in sorted(ROOT.glob("cvfinetune/**/*.py"))
    if (text := path.read_text(encoding="utf-8"))
}
PUBLIC = [name for name, text in SOURCES.items() if "._" not in name and "\n__all__ = " in text]
REFERENCE = re.findall(
    r"^\| `([\w.]+)`", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.MULTILINE
)
MAIN = {
    "cvfinetune": "Run accelerate fit load",
    "cvfinetune.data": "Annotations ImageDataset Loader",
    "cvfinetune.finetuner": "Finetuner",
    "cvfinetune.inference": "Predictor",
    "cvfinetune.models": "Classifier Model ModelFactory",
    "cvfinetune.optimizer_hooks": "FinetuneLR LayerDecay parameter_groups",
    "cvfinetune.options": "Options",
    "cvfinetune.schedules": "OneCycle create register",
}


def offered_by(name):
    module = importlib.import_module(name)
    return {key: value for key in module.__all__ if callable(value := getattr(module, key))}


def test_the_reference_has_every_public_name():
    listed = [value for name in REFERENCE for value in offered_by(name).values()]
    names = {f"{name}.{k}": v for name in PUBLIC for k, v in offered_by(name).items()}
    assert not [name for name, value in names.items() if value not in listed]


@pytest.mark.parametrize("module", REFERENCE)
def test_every_public_name_has_a_docstring(module):
    missing = []
    for name, value in offered_by(module).items():
        # A dataclass without one gets its signature in its place.
        if not value.__doc__ or value.__doc__.startswith(f"{name}("):
            missing.append(name)
        if inspect.isclass(value):
            missing += [f"{name}.{member}" for member in undocumented_members(value)]
    assert not missing


def undocumented_members(cls):
    """An override needs none: the base class says what it is for."""
    for name, member in vars(cls).items():
        function = getattr(member, "__func__", None) or getattr(member, "fget", member)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("cvfinetune")
        is_new = not any(hasattr(base, name) for base in cls.__mro__[1:])
        # Every Chainer user knows `serialize`.
        if is_ours and is_new and name[0] != "_" and name != "serialize" and not function.__doc__:
            yield name


@pytest.mark.parametrize("module", MAIN)
def test_the_main_names_have_an_example_that_runs(module):
    def runs(value):
        examples = doctest.DocTestParser().get_examples(value.__doc__)
        return examples and not any(example.options.get(doctest.SKIP) for example in examples)

    assert not [name for name in MAIN[module].split() if not runs(offered_by(module)[name])]


@pytest.mark.parametrize("module", [name for name, text in SOURCES.items() if ">>> " in text])
def test_examples_run(module, reader, finished_run):
    """They may use photos/, splits/ with train/ and val/, new.jpg, and a finished run/."""
    shutil.copytree(finished_run, "run")
    results = doctest.testmod(importlib.import_module(module), optionflags=doctest.ELLIPSIS)
    assert not results.failed
