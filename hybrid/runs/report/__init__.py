"""`report.html`: one page that needs nothing but a browser. A pipeline builds its own section from these parts."""

from hybrid.runs.report.charts import Line, chart
from hybrid.runs.report.markup import Html, facts, fragment, table, tag
from hybrid.runs.report.page import Section, Subject

__all__ = ["Html", "Line", "Section", "Subject", "chart", "facts", "fragment", "table", "tag"]
