"""Download the two releases, fix them and place them in the wheel."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools.command.build_py import build_py

from bundling.fixes import read_fixes

FOLDER = "_cvfinetune_bundle"  # also named in cvfinetune/_bundle.py
_HERE = Path(__file__).parent


class BuildWithBundle(build_py):
    """Adds the folder, and a .pth file that puts it on the path after site-packages."""

    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from build_lib, only what is already in install_lib.
        install: Any = self.get_finalized_command("install")
        root = Path(install.install_lib if self.editable_mode else self.build_lib)
        bundle = root / FOLDER
        shutil.rmtree(bundle, ignore_errors=True)
        try:
            _download(bundle)
            _replace_metadata_with_notices(bundle)
            for fix in read_fixes():
                fix.apply(bundle)
            (root / f"{FOLDER}.pth").write_text(f"{FOLDER}\n")
        except Exception as error:
            # An editable build would swallow any other exception and install an unfixed Chainer.
            raise SystemExit(f"Could not bundle Chainer: {error}") from error


def _download(bundle: Path) -> None:
    # Without --no-cache-dir, an unfixed Chainer wheel would stay in the user's pip cache.
    flags = "--no-deps --no-build-isolation --require-hashes --no-user --no-compile --no-cache-dir"
    pip = [sys.executable, "-m", "pip", "install", *flags.split()]
    subprocess.run([*pip, "--target", bundle, "-r", _HERE / "releases.txt"], check=True)


def _replace_metadata_with_notices(bundle: Path) -> None:
    """With their metadata, `pip freeze` would list two releases that pip cannot install."""
    (licence,) = bundle.glob("chainer-*.dist-info/**/LICENSE")
    shutil.copyfile(licence, bundle / "LICENSE.chainer")
    shutil.copyfile(_HERE / "NOTICE.txt", bundle / "NOTICE.txt")
    for metadata in list(bundle.glob("*.dist-info")):
        shutil.rmtree(metadata)
    (bundle / "requirements.txt").unlink()  # cvargparse installs this beside its package
