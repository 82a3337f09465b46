"""Adds the step that bundles Chainer. The metadata is in pyproject.toml."""

import sys
import tomllib
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).parent))  # build front ends leave the project off the path

from bundling.command import BuildWithBundle
from bundling.installer import installable

project = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text(encoding="utf-8"))
setup(
    cmdclass={"build_py": BuildWithBundle},
    install_requires=installable(project["tool"]["cvfinetune"]["dependencies"]),
)
