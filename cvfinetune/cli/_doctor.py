"""Show versions, devices and back ends, and check each kernel against Chainer's own result."""

import json
import platform
import signal
import subprocess
import sys
from importlib import metadata

import cvfinetune
from cvfinetune.cli._shared import Parser, show

_PACKAGES = (
    *("numpy", "pillow", "onednn-cpu-gomp", "cupy-cuda12x", "cupy-cuda13x", "nvidia-cudnn-cu12"),
    *("nvidia-cudnn-cu13", "nvidia-nccl-cu12", "nvidia-nccl-cu13", "mpi4py", "onnx", "onnxruntime"),
)
_EXTRAS = {"mpi4py": ("Several processes", "mpi"), "onnx": ("Export", "onnx")}


def main(argv: list[str]) -> None:
    parser = Parser("doctor", __doc__)
    parser.add_argument("--gpu", "-g", type=int, default=0, metavar="ID", help="-1 for none")
    args = parser.read(argv)
    import chainer

    show(f"cvfinetune {cvfinetune.__version__}, Python {platform.python_version()}")
    show(f"{platform.platform()}\nchainer {chainer.__version__}")
    for name in _PACKAGES:
        try:
            show(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            if name in _EXTRAS:
                purpose, extra = _EXTRAS[name]
                show(f'{name} is missing. {purpose}: pip install ".[{extra}]" in the checkout.')

    healthy = _check(-1, "onednn", args.debug)
    if args.gpu != -1:
        healthy &= _check(args.gpu, "cudnn", args.debug)
    show("\nNo kernel failed." if healthy else "\nA kernel failed. Avoid it with --backend.")
    if not healthy:
        sys.exit(1)


def _check(gpu: int, backend: str, debug: bool) -> bool:
    """Passes on what a child process finds, so that a crash there ends as a line of the report."""
    show("\nCPU" if gpu == -1 else f"\nGPU {gpu}")
    command = [sys.executable, "-P", "-m", f"{__package__}._doctor_child", str(gpu), backend]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    healthy, step = True, "the start"
    for line in child.stdout.splitlines():
        match json.loads(line) if line.startswith('["') else line:
            case ["step", step]:
                pass
            case [kind, text]:
                show(f"  {text}")
                healthy &= kind != "failed"
    if status := child.returncode:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        show(f"    CRASHED at {step} ({how})")
        healthy = False
    if debug or not healthy:
        for line in child.stderr.splitlines()[None if debug else -5 :]:
            show(f"      {line}")
    return healthy
