"""What the build has to know of the installer that runs it, and of its system."""

import argparse
import os
import platform
import sys
from pathlib import Path


def installable(requirements: list[str]) -> list[str]:
    """oneDNN has wheels only for glibc, and no marker tells that from Alpine's musl."""
    has_musl = sys.platform == "linux" and platform.libc_ver()[0] != "glibc"
    return [line for line in requirements if not (has_musl and line.startswith("onednn"))]


def index_settings(pid: int) -> dict[str, str]:
    """The variables that make our pip look where this process's command line says.

    pip and uv keep their flags from a build. Only Linux shows them, so elsewhere there are none.
    """
    try:
        words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
        folder = Path(f"/proc/{pid}/cwd").readlink()
    except OSError:
        return {}
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--no-index", action="store_true")
    parser.add_argument("--find-links", "-f", action="append", default=[])
    parser.add_argument("--index-url", "-i", "--default-index", nargs="?")
    parser.add_argument("--extra-index-url", action="append", default=[])
    try:
        given, _ = parser.parse_known_args(words[1:])
    except argparse.ArgumentError:  # another program, to which these letters mean something else
        return {}

    def urls(variable: str, places: list[str]) -> str:
        """The variable is split at spaces, which a URL has none of."""
        added = [p if "://" in p else (folder / os.path.expanduser(p)).as_uri() for p in places]
        return " ".join(added and os.environ.get(variable, "").split() + added)

    settings = {
        "PIP_NO_INDEX": "1" * given.no_index,
        "PIP_INDEX_URL": given.index_url,
        "PIP_FIND_LINKS": urls("PIP_FIND_LINKS", given.find_links),
        "PIP_EXTRA_INDEX_URL": urls("PIP_EXTRA_INDEX_URL", given.extra_index_url),
    }
    return {name: value for name, value in settings.items() if value}
