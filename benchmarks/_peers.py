"""What the benchmarks share: the peer, and the names of machine and threads."""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path


def add_peer_option(parser: argparse.ArgumentParser) -> None:
    def interpreter(path: str) -> str:
        if not shutil.which(path):
            raise argparse.ArgumentTypeError(f"{path} is not a program; see benchmarks/README.md")
        return path

    default = os.environ.get("PEER_PYTHON")
    parser.add_argument(
        "--peer_python",
        type=interpreter,
        default=default,
        required=not default,
        help="a Python with benchmarks/requirements.txt installed (default: $PEER_PYTHON)",
    )


def environment(threads: int) -> dict[str, str]:
    """This process's environment, with every numerical library held to the same threads."""
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    return os.environ | dict.fromkeys(names, str(threads))


def processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def timed(command, threads):
    """With one thread, the time is the processor's, which other work disturbs less."""

    def clock():
        return sum(os.times()[2:4]) if threads == 1 else time.perf_counter()

    start = clock()
    printed = subprocess.check_output(command, env=environment(threads), text=True)
    return clock() - start, printed


def tuned_script(peer_python, samples, threads, scored=True):
    """Run the peer of whole runs, print its result, and return its seconds."""
    with tempfile.TemporaryDirectory() as folder:
        (listing := Path(folder, "samples.json")).write_text(json.dumps(samples))
        script = Path(__file__).with_name("_tuned_script.py")
        seconds, printed = timed([peer_python, script, listing], threads)
    print("PyTorch    ", f"{float(printed):.1%} " * scored + f"in {seconds:.0f} s", flush=True)
    return seconds
