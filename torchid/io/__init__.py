"""From a data file to a `Table`, and from single-cell counts to principal components."""

from torchid.io.cells import as_text
from torchid.io.counts import N_GENES, CountReduction, is_counts, reduce_counts
from torchid.io.reading import FORMATS, read
from torchid.io.table import MAX_CLASSES, Table, count, listing

__all__ = [
    "FORMATS",
    "MAX_CLASSES",
    "N_GENES",
    "CountReduction",
    "Table",
    "as_text",
    "count",
    "is_counts",
    "listing",
    "read",
    "reduce_counts",
]
