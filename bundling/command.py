"""Download the two releases, fix them and place them in the wheel."""

import shutil
import subprocess
import sys
from pathlib import Path

from setuptools.command.build_py import build_py

from bundling.fixes import FIXES

FOLDER = "_cvfinetune_bundle"
_HERE = Path(__file__).parent


class BuildWithBundle(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from build_lib, only what is already in install_lib.
        install = self.get_finalized_command("install")
        root = Path(install.install_lib if self.editable_mode else self.build_lib)
        bundle = root / FOLDER
        shutil.rmtree(bundle, ignore_errors=True)
        _download(bundle)
        for fix in FIXES:
            fix.apply(bundle)
        (root / f"{FOLDER}.pth").write_text(f"{FOLDER}\n")


def _download(bundle: Path) -> None:
    # Without --no-cache-dir, an unfixed Chainer wheel would stay in the user's pip cache.
    flags = "--no-deps --no-build-isolation --require-hashes --no-user --no-compile --no-cache-dir"
    pip = [sys.executable, "-m", "pip", "install", *flags.split(), "--target", str(bundle)]
    if subprocess.run([*pip, "-r", str(_HERE / "releases.txt")], check=False).returncode:
        raise SystemExit("pip could not fetch Chainer and cvargparse; its message is above.")
    for metadata in bundle.glob("*.dist-info"):
        shutil.rmtree(metadata)
