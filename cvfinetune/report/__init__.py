"""Pages and tables from plain results."""

from cvfinetune.report._page import write_report

__all__ = ["write_report"]
