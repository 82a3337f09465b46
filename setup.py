"""Adds the step that bundles Chainer. The metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).parent))  # build front ends leave the project off the path

from bundling.command import BuildWithBundle

setup(cmdclass={"build_py": BuildWithBundle})
