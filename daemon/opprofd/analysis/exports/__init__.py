"""A profile in the formats of other tools. A new one is a file here, and a line in formats.py."""

from opprofd.analysis.exports.formats import FORMATS, Export, export

__all__ = ["FORMATS", "Export", "export"]
