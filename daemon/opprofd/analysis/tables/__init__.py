"""The report's views as data."""

from opprofd.analysis.tables.model import Column, Table, Value
from opprofd.analysis.tables.views import VIEWS, sorted_report, table, view_name

__all__ = ["VIEWS", "Column", "Table", "Value", "sorted_report", "table", "view_name"]
