"""A name that scripts for cvfinetune 0.12 import."""

import logging
import platform


class HostnameFilter(logging.Filter):
    """Lets a log format use `hostname`."""

    def filter(self, record: logging.LogRecord) -> bool:
        record.hostname = platform.node()
        return True
