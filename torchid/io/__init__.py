"""From a data file to a `Table`, and from single-cell counts to principal components."""

from torchid.io.cells import as_text
from torchid.io.counts import CountReduction, is_counts, reduce_counts
from torchid.io.reading import FORMATS, read
from torchid.io.table import MAX_CLASSES, Table, count, listing

__all__ = [
    "FORMATS",
    "MAX_CLASSES",
    "CountReduction",
    "Table",
    "as_text",
    "count",
    "is_counts",
    "listing",
    "read",
    "reduce_counts",
]
