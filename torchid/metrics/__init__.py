"""Scores of an embedding."""

from torchid.metrics.embedding import qdm, qgc, qnp, quality_table, rms_distance, variance_explained

__all__ = ["qdm", "qgc", "qnp", "quality_table", "rms_distance", "variance_explained"]
