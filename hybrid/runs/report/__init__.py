"""`report.html`: one page that needs nothing but a browser. A pipeline builds its own section from these parts."""

from hybrid.runs.metrics.history import History
from hybrid.runs.metrics.series import Series
from hybrid.runs.report.charts import Line, chart
from hybrid.runs.report.markup import Html, facts, fragment, table, tag
from hybrid.runs.report.page import Subject

__all__ = ["History", "Html", "Line", "Series", "Subject", "chart", "facts", "fragment", "table", "tag"]
