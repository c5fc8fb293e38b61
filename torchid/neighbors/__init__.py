"""Exact nearest neighbours: propose, refine, certify. Also the finding of redundant rows."""

from torchid.neighbors.api import Neighbors, count_points, fewest_points, knn, known_neighbors, open_cloud
from torchid.neighbors.cloud import Cloud, search
from torchid.neighbors.fused import objection as fused_scan_objection
from torchid.neighbors.neighborhood import Neighborhood, TooFewPointsError, find_neighborhood
from torchid.neighbors.redundancy.blending import Blend, blend, rebin
from torchid.neighbors.redundancy.identical import count_copies, identical_rows
from torchid.neighbors.space import Space, take_points

__all__ = [
    "Blend",
    "Cloud",
    "Neighborhood",
    "Neighbors",
    "Space",
    "TooFewPointsError",
    "blend",
    "count_copies",
    "count_points",
    "fewest_points",
    "find_neighborhood",
    "fused_scan_objection",
    "identical_rows",
    "knn",
    "known_neighbors",
    "open_cloud",
    "rebin",
    "search",
    "take_points",
]
