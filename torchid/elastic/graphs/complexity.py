"""The three complexities of a principal graph, and the choice of its size."""

import math
from typing import Any

import numpy as np

from torchid.elastic.assignment import closeness
from torchid.elastic.graphs.search import Search, Stage


def describe(search: Search, stage: Stage, scale: float) -> dict[str, Any]:
    """One row of ``history_``, for a graph in the frame of the search's cells."""
    nodes, edges, degree = stage.nodes, stage.edges, stage.adjacency.sum(1).astype(np.int64)
    size = len(nodes)
    squared = closeness(search.rows, nodes).amax(0).neg_().clamp_(min=0)
    positions = nodes.numpy()
    means = stage.adjacency @ positions / degree.clip(1)[:, None]
    bending = search.bend * np.square(positions - means)[degree > 1].sum()
    forks = np.bincount(degree, minlength=4)[3:]
    error = float(squared.clamp(max=search.radius**2) @ search.weights)
    return {
        "n_nodes": size,
        "energy": (error + float((stage.matrix @ nodes * nodes).sum())) * scale**2,
        # Untrimmed, so that a graph which gives up on the points can't seem to explain them.
        "variance_explained": 1 - float(squared @ search.weights / search.weighted[:, nodes.shape[1]].sum()),
        "geometric": float(bending) * size**2 * scale**2,
        "structural": size + len(edges) + int(degree[degree > 2].sum()),
        "construction": stage.n_rewrites,
        "barcode": f"{'|'.join(map(str, forks[::-1]))}||{size}",
    }


def knee(history: list[dict[str, Any]]) -> int:
    """The step where the log of the energy, against the number of nodes, lies farthest below its chord."""
    sizes = np.array([step["n_nodes"] for step in history])
    levels = np.array([math.log(max(step["energy"], 1e-300)) for step in history])
    return int((levels - np.interp(sizes, sizes[[0, -1]], levels[[0, -1]])).argmin())
