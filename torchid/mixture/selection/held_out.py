"""Finding the segments, and their number, on held-out ratios.

The points are split at random into two halves, each with its own neighbours and ratios. Labels are fitted on
both, and judged by the ratios of the *other* half, whose noise they cannot have followed.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import xlogy
from torch import Tensor

from torchid.cuda_graphs import CudaGraphStep
from torchid.dimension.ratios import ratio_statistic
from torchid.mixture.mcmc.graph import colour_graph, edge_list, segment_sums
from torchid.mixture.mcmc.moves import flip_clusters
from torchid.mixture.mcmc.starts import split_segments
from torchid.mixture.mcmc.sweep import Chains
from torchid.mixture.model import N_RATIOS, POTTS_Q, POTTS_ZETA, Model
from torchid.mixture.priors import DimensionPrior
from torchid.mixture.selection.isolation import FEWEST_POINTS, differ_in_isolation
from torchid.neighbors import Space, search, take_points

# Each candidate cuts every segment so far into some pieces, by the statistic smoothed over some steps.
_CANDIDATES = ((2, 40), (3, 0), (3, 12), (4, 3), (4, 40))
_ROUNDS, _SWEEPS = 3, 8
# The least log ratio of two dimensions: outright, and per share of edges that lead up or down between them.
_LEAST_RATIO, _PER_LEAK_UP, _PER_LEAK_DOWN = 0.1, 8.0, 2.0


@dataclass(frozen=True)
class _Totals:
    """What is known of each segment. Every entry adds up when two are merged."""

    n_ratios: np.ndarray
    sums: np.ndarray
    """The number and the summed statistic of the held-out ratios."""
    edges: np.ndarray
    """``(segments, segments)`` edges from one to another."""
    members: np.ndarray
    """``(segments, candidate's labels)``, 1 where a label is part of a segment."""

    def regroup(self, groups: np.ndarray) -> "_Totals":
        """The table of the unions in the rows of ``groups``, in order of rising dimension."""
        groups = groups[np.argsort((groups @ self.n_ratios) / (groups @ self.sums), kind="stable")]
        return _Totals(
            groups @ self.n_ratios, groups @ self.sums, groups @ self.edges @ groups.T, groups @ self.members
        )

    def merge(self, first: int, second: int) -> "_Totals":
        groups = np.eye(len(self.sums))
        groups[first, second] = 1
        return self.regroup(np.delete(groups, second, 0))

    def losses(self) -> np.ndarray:
        """The held-out log likelihood that merging each (lower, higher) pair would cost; inf elsewhere."""
        alone = _log_likelihood(self.n_ratios, self.sums)
        joined = _log_likelihood(
            np.add.outer(self.n_ratios, self.n_ratios), np.add.outer(self.sums, self.sums)
        )
        return np.where(np.tri(len(alone), dtype=bool), np.inf, np.add.outer(alone, alone) - joined)


def _log_likelihood(n_ratios: np.ndarray, sums: np.ndarray) -> np.ndarray:
    return xlogy(n_ratios, n_ratios / sums)


def _nearest_among(points: Tensor, rows: Tensor, queries: Tensor, space: Space) -> Tensor:
    """For each of the rows ``queries``, the position in ``rows`` of its nearest point."""
    if space.metric == "precomputed":
        return points[queries[:, None], rows].argmin(1)
    return search(points[rows], 1, space, queries=points[queries])[1][:, 0]


class HeldOut:
    """The search for segments among distinct ``(points, features)`` that are in random order."""

    def __init__(
        self, points: Tensor, space: Space, upper: float, min_difference: float, generator: torch.Generator
    ) -> None:
        self.points, self.space, self.upper, self.min_difference = points, space, upper, min_difference
        self.generator, self.penalty = generator, 2 * math.log(len(points))
        self.scores = {1: 0.0}
        """The best penalised gain in held-out log likelihood seen for each number of distinct segments."""

    def labels(self, max_components: int) -> Tensor:
        """``(points,)`` segments in order of rising dimension.

        Each round cuts up the segments so far in several ways, samples all the candidates as one batch,
        merges the pieces that do not really differ, and keeps the best. It ends when no segment is gained.
        """
        labels = torch.zeros(len(self.points), dtype=torch.int64, device=self.points.device)
        if len(labels) < 2 * FEWEST_POINTS or max_components == 1:
            return labels
        self._split_in_halves()
        count, grew = 1, True
        while grew:
            merged = [(self._merged(fit, max_components), fit) for fit in self._candidates(labels, count)]
            grew = False
            # Scores vary with the labels at the borders by more than a subtle segment adds, so they only
            # decide between candidates with equally many segments.
            for table, fit in sorted(merged, key=lambda pair: (-len(pair[0].sums), -self._score(pair[0]))):
                if len(table.sums) > count and len((table := self._confirmed(table, fit)).sums) > count:
                    labels, count, grew = _relabel(table, fit), len(table.sums), True
                    self.scores[count] = self._score(table)
        return labels

    def _split_in_halves(self) -> None:
        first, second = torch.arange(len(self.points), device=self.points.device).tensor_split(2)
        (near, among), (far, others) = (
            search(take_points(self.points, half, self.space), N_RATIOS + 1, self.space)
            for half in (first, second)
        )
        self.statistics = ratio_statistic(torch.cat([near, far]).double()).clamp_(min=1e-9)
        self.neighbors = torch.cat([among, others + len(first)])[:, :POTTS_Q].contiguous()
        ahead = _nearest_among(self.points, second, first, self.space) + len(first)
        self.twins = torch.cat([ahead, _nearest_among(self.points, first, second, self.space)])
        self.graph = colour_graph(self.neighbors, self.generator)

    def _candidates(self, labels: Tensor, count: int) -> Tensor:
        """``(candidates, points)`` labels from short runs of the size-neutral model."""
        starts = [split_segments(labels, self.statistics, self.neighbors, *cut) for cut in _CANDIDATES]
        model = Model(N_RATIOS, POTTS_ZETA, DimensionPrior(1.0, 0.05))
        widths = [count * pieces for pieces, _ in _CANDIDATES]
        chains = Chains(model, self.graph, self.statistics, torch.stack(starts), widths, self.generator)
        visits = torch.zeros_like(chains.members)
        sweep = CudaGraphStep(chains.sweep, labels.device, self.generator)
        for number in range(_ROUNDS):
            if number:
                flip_clusters(chains)
            visits.zero_()
            for _ in range(_SWEEPS):
                sweep()
                visits += chains.members
        return visits.max(1).indices[self.graph.position].T

    def _score(self, table: _Totals) -> float:
        whole = _log_likelihood(table.n_ratios.sum(), table.sums.sum())
        gain = _log_likelihood(table.n_ratios, table.sums).sum() - whole
        return float(gain - self.penalty * (len(table.sums) - 1))

    def _merged(self, fit: Tensor, max_components: int) -> _Totals:
        width, held_out = int(fit.max()) + 1, fit[self.twins]
        tails, heads = edge_list(self.neighbors)
        edges = (fit[tails] * width + fit[heads]).bincount(minlength=width**2).view(width, width)
        n_ratios = N_RATIOS * held_out.bincount(minlength=width).double().cpu().numpy()
        sums = segment_sums(self.statistics, held_out, width).cpu().numpy()
        # A label that no held-out point received joins the largest.
        groups = np.eye(width)
        groups[n_ratios.argmax(), n_ratios == 0] = 1
        table = _Totals(n_ratios, sums, edges.double().cpu().numpy(), np.eye(width))
        return self._merge_alike(table.regroup(groups[n_ratios > 0]), max_components)

    def _merge_alike(self, table: _Totals, max_components: int) -> _Totals:
        """Merge pairs that do not really differ, the most alike first, and then any beyond the limit.

        Where two manifolds meet, the one of lower dimension is the denser, and keeps its neighbours. Edges
        that leave it mark a gradual change within one manifold, so they raise the difference that is needed.
        """
        while len(table.sums) > 1:
            losses, dimensions = table.losses(), np.minimum(table.n_ratios / table.sums, self.upper)
            low, high = dimensions[:, None], dimensions[None]
            leaks = table.edges / table.edges.sum(1, keepdims=True)
            # A sparse manifold around a dense one may have all its neighbours there.
            needed = np.maximum(_PER_LEAK_UP * leaks, np.clip(_PER_LEAK_DOWN * leaks.T, _LEAST_RATIO, 1))
            alike = (
                (losses < self.penalty) | (high - low < self.min_difference) | (np.log(high / low) < needed)
            )
            if np.isfinite(losses[alike]).any():
                losses[~alike] = np.inf
            elif len(table.sums) <= max_components:
                break
            table = table.merge(*divmod(int(losses.argmin()), len(losses)))
        return table

    def _confirmed(self, table: _Totals, fit: Tensor) -> _Totals:
        """Merge successive segments unless their own points, searched alone, differ in dimension too."""
        while (lower := self.first_alike(_relabel(table, fit), len(table.sums))) is not None:
            table = self._merge_alike(table.merge(lower, lower + 1), len(table.sums))
        return table

    def first_alike(self, labels: Tensor, count: int) -> int | None:
        """The first of ``count`` segments, by rising dimension, that in isolation equals the next."""
        rows = [(labels == k).nonzero()[:, 0] for k in range(count)]
        alike = (
            k for k in range(count - 1) if not differ_in_isolation(self.points, self.space, *rows[k : k + 2])
        )
        return next(alike, None)


def _relabel(table: _Totals, fit: Tensor) -> Tensor:
    return torch.as_tensor(table.members.argmax(0), device=fit.device)[fit]
