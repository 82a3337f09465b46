"""Where a script's log messages go."""

import logging
import sys
from pathlib import Path

from tqdm import tqdm

from cvfinetune._ranks import launched_rank
from cvfinetune.errors import UserError

_CHATTY_LIBRARIES = "httpx httpx2 httpcore httpcore2 matplotlib PIL filelock urllib3".split()  # noqa: SIM905
_installed: list[logging.Handler] = []


class _Console(logging.Handler):
    """Prints above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        tqdm.write(level + self.format(record), file=sys.stderr)


def configure_messages(debug: bool, level: str = "INFO", logfile: str = "") -> None:
    UserError.show_traceback = debug
    root = logging.getLogger()
    while _installed:
        root.removeHandler(handler := _installed.pop())
        handler.close()
    if launched_rank() != 0:
        root.setLevel(logging.ERROR)
        return
    root.setLevel(logging.DEBUG if debug else level)
    for name in _CHATTY_LIBRARIES:
        logging.getLogger(name).setLevel(logging.WARNING)
    _installed.append(_Console())
    if logfile:
        _installed.append(_file_handler(Path(logfile).expanduser()))
    for handler in _installed:
        root.addHandler(handler)


def _file_handler(path: Path) -> logging.Handler:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, encoding="utf-8")  # appends, for resumed runs
    except OSError as error:
        raise UserError(f"Cannot write --logfile {path}: {error.strerror}.") from error
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    return handler
