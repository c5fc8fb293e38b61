"""From a data file to a `Table`: its format, the layout of its text, and the role of each column."""

from torchid.io.formats import read
from torchid.io.table import MAX_CLASSES, ReadOptions, Table, count, listing

__all__ = ["MAX_CLASSES", "ReadOptions", "Table", "count", "listing", "read"]
