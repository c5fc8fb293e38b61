"""Rows binned along a graph, and the piecewise linear functions on it.

A bin holds the rows of one edge and one level of pseudotime. Tests and trends need only sums over the bins,
so the values are read once, and sparse ones stay sparse.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchid.elastic.assignment import sum_by_owner
from torchid.memory import chunks

N_LEVELS = 64
# Edges are divided until the graph has this many segments, so that trends are finer than a few nodes.
_SEGMENTS = 96
_SHORTEST_EDGE = 1e-3  # of the mean edge, so that slopes stay finite
_POWERS = 4
# A sum of squares this far below the uncentred one is rounding error.
ROUNDING = 1e-12


class Bins:
    """The bins of rows at a ``position`` on an ``edge``, at some ``times``, on edges of such ``lengths``.

    ``of_row`` is each row's bin. ``sizes``, ``edge``, ``level`` and ``times`` describe the bins. A function
    is given by its values at the ends of the segments: ``hats`` takes those to its ``(bins,)`` values, and
    ``steps`` to its ``(segments,)`` differences. Lengths are in units of the span of the times.
    """

    def __init__(
        self,
        edges: np.ndarray,
        lengths: np.ndarray,
        edge: np.ndarray,
        position: np.ndarray,
        times: np.ndarray,
    ) -> None:
        self.span = float(np.ptp(times))
        if not self.span:
            raise ValueError(f"All {len(times)} rows of X that the root reaches have the same pseudotime.")
        level = ((times - times.min()) / self.span * N_LEVELS).astype(np.int64).clip(max=N_LEVELS - 1)
        keys, self.of_row, self.sizes = np.unique(edge * N_LEVELS + level, False, True, True)
        self.edge, self.level = divmod(keys, N_LEVELS)
        self.times, place = (np.bincount(self.of_row, values) / self.sizes for values in (times, position))

        # An edge at a leaf is stretched over the rows beyond it.
        low, high = np.zeros(len(edges)), np.ones(len(edges))
        np.minimum.at(low, self.edge, place)
        np.maximum.at(high, self.edge, place)
        parts, n_nodes = -(-_SEGMENTS // len(edges)), edges.max() + 1
        inner = n_nodes + np.arange(len(edges) * (parts - 1)).reshape(len(edges), -1)
        chains = np.column_stack([edges[:, 0], inner, edges[:, 1]])
        vertices = np.eye(chains.max() + 1)
        first, second = vertices[chains[:, :-1].ravel()], vertices[chains[:, 1:].ravel()]
        place = (place - low[self.edge]) / (high - low)[self.edge] * parts
        part = place.astype(np.int64).clip(max=parts - 1)
        self.segment, self.steps = self.edge * parts + part, second - first
        self.hats = first[self.segment] + (place - part)[:, None] * self.steps[self.segment]
        lengths = lengths.clip(_SHORTEST_EDGE * lengths.mean())
        self.lengths = (lengths * (high - low) / parts / self.span).repeat(parts)

    def roughness(self, weights: np.ndarray) -> np.ndarray:
        """The quadratic form of the sum of the squared slopes, with a weight for each segment."""
        return self.steps.T @ (self.steps * (weights / self.lengths**2)[:, None])


@dataclass
class Sums:
    """Sums of some features less their ``offsets``.

    ``powers``, of shape ``(4, bins, features)``, sums their first four powers over each bin. ``products``, of
    shape ``(columns, features)``, sums their products with some centred columns over all the rows.
    """

    powers: np.ndarray
    products: np.ndarray
    offsets: np.ndarray

    def squares(self, n_rows: int) -> np.ndarray:
        """Each feature's sum of squares about its mean, kept above rounding error."""
        first, second = self.powers[:2].sum(1)
        return (second - first**2 / n_rows).clip(ROUNDING * second + 1e-300)


def binned_sums(values: Any, rows: np.ndarray, bins: Bins, columns: np.ndarray) -> Iterator[Sums]:
    """The `Sums` over the ``rows`` of a tensor or a CSC matrix, for some features at a time."""
    n_bins, cpu = len(bins.sizes), torch.device("cpu")
    if isinstance(values, Tensor):
        index, owners, factors = (torch.from_numpy(x).to(values.device) for x in (rows, bins.of_row, columns))
        for part in chunks(values.shape[1], 16 * len(rows) + 100 * n_bins, values.device, least=128):
            block = values[:, part][index].double()
            # A missing value counts as the mean.
            offsets = block.nanmean(0).nan_to_num_()
            power, powers = block.sub_(offsets).nan_to_num_().clone(), []
            for _ in range(_POWERS):
                powers.append(sum_by_owner(power, owners, n_bins))
                power.mul_(block)
            yield Sums(*(x.cpu().numpy() for x in (torch.stack(powers), factors.mT @ block, offsets)))
        return
    matrix = values if len(rows) == values.shape[0] else values[rows]
    for part in chunks(matrix.shape[1], 40 * matrix.nnz // matrix.shape[1] + 100 * n_bins, cpu, least=512):
        sparse = matrix[:, part].astype(np.float64)
        sparse.sum_duplicates()
        if not np.isfinite(sparse.data).all():
            raise ValueError("Sparse values must be finite; they contain NaN or inf.")
        width = sparse.shape[1]
        slots = bins.of_row[sparse.indices] + (n_bins * np.arange(width)).repeat(np.diff(sparse.indptr))
        terms = accumulate([sparse.data] * _POWERS, np.multiply)
        sums = np.stack([np.bincount(slots, term, width * n_bins).reshape(width, -1).T for term in terms])
        yield Sums(sums, (sparse.T @ columns).T, np.zeros(width))
