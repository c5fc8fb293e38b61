"""Exact nearest neighbours: propose, refine, certify. Also the merging of duplicate rows."""

from torchid.neighbors.api import Neighbors, knn
from torchid.neighbors.cloud import search
from torchid.neighbors.neighborhood import Neighborhood, neighborhood
from torchid.neighbors.space import Space

__all__ = [
    "Neighborhood",
    "Neighbors",
    "Space",
    "knn",
    "neighborhood",
    "search",
]
