"""Compiles C++ to shared libraries, and keeps them in the venv."""

import functools
import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

INCLUDE = Path(__file__).parent / "include"
_CACHE = Path(sys.prefix) / "compiled"
_FLAGS = (
    *("-std=c++17", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fno-asynchronous-unwind-tables"),
    *("-fPIC", "-shared", "-pipe", "-fno-use-linker-plugin"),
    "-nostdlib",  # the linker then reads no library; Python has loaded them all
    *(["-mf16c"] if platform.machine() == "x86_64" else []),
)


class CompileError(Exception):
    pass


def build(source, *flags):
    """The path of the library."""
    command = ["g++", *_FLAGS, f"-I{INCLUDE}", *flags, "-xc++", "-", "-lgcc"]
    key = hashlib.sha256(repr((source, command, _headers())).encode()).hexdigest()[:32]
    path = _CACHE / f"{key}.so"
    if not path.exists():
        _CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:  # others see it only when whole
            draft = Path(folder) / path.name
            # Tests empty the PATH, to hide programs from the product.
            environment = {"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath}
            done = subprocess.run(
                [*command, "-o", draft],
                input=source,
                env=environment,
                text=True,
                capture_output=True,
                check=False,
            )
            if done.returncode:
                raise CompileError(done.stderr)
            draft.replace(path)
    return path


@functools.cache
def _headers():
    files = sorted(path for path in INCLUDE.rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
