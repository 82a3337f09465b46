"""Download the releases, fix them and place them in the wheel."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from setuptools.command.build_py import build_py

from bundling.fixes import read_fixes
from bundling.installer import index_settings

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
            _pip("install", "releases.txt", "--no-user", "--no-compile", "--target", bundle)
            _unpack_chainercv(bundle)
            _replace_metadata_with_notices(bundle)
            for fix in read_fixes():
                fix.apply(bundle)
            (root / f"{FOLDER}.pth").write_text(f"{FOLDER}\n")
        except Exception as error:
            # An editable build would swallow any other exception and install an unfixed Chainer.
            raise SystemExit(f"Could not bundle Chainer: {error}") from error


def _pip(command: str, requirements: str, *arguments: str | Path) -> None:
    # Without --no-cache-dir, an unfixed Chainer wheel would stay in the user's pip cache.
    flags = "--no-deps --no-build-isolation --require-hashes --no-cache-dir"
    pip = [sys.executable, "-m", "pip", command, *flags.split(), "--disable-pip-version-check"]
    environment = os.environ | index_settings(os.getppid())
    subprocess.run([*pip, *arguments, "-r", _HERE / requirements], check=True, env=environment)


def _unpack_chainercv(bundle: Path) -> None:
    """Installing it would need a compiler, for one function that a fix does without."""
    with tempfile.TemporaryDirectory() as folder:
        # Without --use-pep517, older pips would fetch NumPy just to read the metadata.
        _pip("download", "chainercv.txt", "--use-pep517", "--dest", folder)
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            for member in archive:
                name = member.name.partition("/")[2]
                is_module = name.startswith("chainercv/") and name.endswith(".py")
                if is_module and (source := archive.extractfile(member)):
                    (bundle / name).parent.mkdir(parents=True, exist_ok=True)
                    (bundle / name).write_bytes(source.read())


def _replace_metadata_with_notices(bundle: Path) -> None:
    """With their metadata, `pip freeze` would list releases that pip cannot install."""
    for name in ("chainer", "chainercv2"):
        (licence,) = bundle.glob(f"{name}-*.dist-info/**/LICENSE*")
        shutil.copyfile(licence, bundle / f"LICENSE.{name}")
    shutil.copyfile(_HERE / "NOTICE.txt", bundle / "NOTICE.txt")
    for metadata in list(bundle.glob("*.dist-info")):
        shutil.rmtree(metadata)
    (bundle / "requirements.txt").unlink()  # cvargparse installs this beside its package
