"""From a data file to a `Table`: its format, the layout of its text, and the role of each column."""

from torchid.cli.reading.formats import read
from torchid.cli.reading.table import ReadOptions, Table

__all__ = ["ReadOptions", "Table", "read"]
