"""Makes a venv in which every Python process has the emulated GPU: install.py FOLDER EXTRA

It holds the requirements of that extra, and sees the venv that runs this script. So the other
tests go on running as they do for a user without CuPy.
"""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def install(folder, extra):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    venv.create(folder, symlinks=True)
    shared = folder / "shared.txt"
    shared.write_text("numpy\n")
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", folder]
    requirements = project["optional-dependencies"][extra]
    subprocess.run([*command, "--excludes", shared, *requirements], check=True)

    # Python runs a .pth file's lines that start with `import`, and adds the others to its path.
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "emulator.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
        f"{CHECKOUT}\n"
        "import tests.emulator.activation as emulator; emulator.activate()\n"
    )


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve(), sys.argv[2])
