"""Pages and tables from plain results."""

from cvfinetune.report._gallery import write_gallery
from cvfinetune.report._html import templates_in
from cvfinetune.report._notebook import as_html
from cvfinetune.report._page import write_report
from cvfinetune.report._tables import write_scores

__all__ = ["write_report"]
