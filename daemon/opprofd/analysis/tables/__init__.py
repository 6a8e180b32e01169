"""The report's views as data."""

from opprofd.analysis.tables.model import Column, Table, Value

__all__ = ["Column", "Table", "Value"]
