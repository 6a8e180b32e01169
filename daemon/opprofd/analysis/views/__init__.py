"""The report's views as data."""

from opprofd.analysis.views.catalogue import VIEWS, sorted_report, table, view_name
from opprofd.analysis.views.model import Column, Table, Value

__all__ = ["VIEWS", "Column", "Table", "Value", "sorted_report", "table", "view_name"]
