"""Scores of an embedding, and comparisons of representations."""

from torchid.metrics.embedding import qdm, qgc, qnp, quality_table, rms_distance, variance_explained
from torchid.metrics.representations import (
    cka,
    compare,
    effective_rank,
    information_imbalance,
    label_overlap,
    neighbor_overlap,
)

__all__ = [
    "cka",
    "compare",
    "effective_rank",
    "information_imbalance",
    "label_overlap",
    "neighbor_overlap",
    "qdm",
    "qgc",
    "qnp",
    "quality_table",
    "rms_distance",
    "variance_explained",
]
