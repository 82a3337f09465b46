"""Make the bundled Chainer importable, and say so when other packages get in the way."""

import logging
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

_FOLDER = "_cvfinetune_bundle"
_REPLACED = ("cvmodelz", "cvdatasets", "chainer_addons")


def activate() -> None:
    # Python reads our .pth file only in site directories, so not after `pip install --target`.
    bundle = Path(__file__).parent.parent / _FOLDER
    if bundle.is_dir() and str(bundle) not in sys.path:
        sys.path.append(str(bundle))

    spec = find_spec("chainer")
    if spec and spec.origin and Path(spec.origin).parent.parent.name != _FOLDER:
        logging.getLogger(__name__).warning(
            "The Chainer in %s hides the one that comes with cvfinetune, and lacks its fixes for "
            "current Python, NumPy and CuPy. Remove it with `pip uninstall chainer`.",
            Path(spec.origin).parent,
        )
    if old := " ".join(name for name in _REPLACED if any(distributions(name=name))):
        logging.getLogger(__name__).warning(
            "Packages for cvfinetune 0.12 are installed, whose files hide or overwrite those of "
            "this release. Run `pip uninstall %s`, and then install cvfinetune again with "
            "--force-reinstall.",
            old,
        )
