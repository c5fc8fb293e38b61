"""Estimators from the growth of a graph's length with the number of points.

On ``n`` points of dimension ``d`` the edges of a neighbour graph or a spanning tree, raised to a power ``p``,
have a mean proportional to ``n^(-p / d)``. Subsamples reuse the neighbours of the one search.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchid.dimension.base import NeighborEstimator
from torchid.dimension.ratios import masked_mean
from torchid.dimension.ties import check_ties
from torchid.distributed import Group
from torchid.inputs import check_count, check_number
from torchid.memory import check_memory, chunks
from torchid.neighbors import Neighborhood
from torchid.numerics import tree_roots

_SIZES = 8
_TREE_NEIGHBORS = 24
# Short clouds vary more and cost less, so they get further halves until about this many rows are drawn from.
_HALVES, _SPANNED_ROWS = 32, 2**14
# Edges count in full up to this multiple of the typical radius.
_SPARSE = 3


def growth_dimension(sizes: Tensor, mean_edges: Tensor, power: float) -> Tensor:
    """``-power`` over the slope of ``log mean_edges`` on ``log sizes``: ``(..., samples) -> (...)``."""
    x = sizes.log() - sizes.log().mean(-1, keepdim=True)
    return -power * x.square().sum(-1) / (x * mean_edges.log()).sum(-1)


def sparse_weights(distances: Tensor, mask: Tensor, group: Group = None) -> Tensor:
    """Factors on the points' edges: ``(..., points, k) -> (..., points)``, below 1 where points are sparse.

    An outlier's edge doesn't shrink as points are added, and can be longer than all the others together. Each
    region's length follows the same law, so weights that are equal in all subsamples change no exponent.
    """
    radii = distances[..., -1]
    return (_SPARSE * masked_mean(radii.log(), mask, group).exp()[..., None] / radii).clamp_max(1).square()


def thinned_edges(edges: Tensor, k: int, shares: Tensor) -> Tensor:
    """The expected mean of the first ``k`` survivors among ``(..., ranks)`` edges: ``(..., shares)``.

    When each point survives with chance ``p``, rank ``j`` is among them if it survives and fewer than ``k``
    of the ``j - 1`` before it do.
    """
    before = torch.arange(edges.shape[-1], dtype=edges.dtype, device=edges.device)[:, None]
    i, p = before.T[:, :k], shares[:, None, None]
    ways = (before + 1).lgamma() - (i + 1).lgamma() - (before - i + 1).lgamma()
    weights = (ways + i * p.log() + torch.xlogy((before - i).clamp_min(0), 1 - p)).exp().sum(-1)
    return edges @ (weights / weights.sum(-1, keepdim=True)).T


def spanning_forest(first: Tensor, second: Tensor, n_nodes: int) -> Tensor:
    """The positions of a minimum spanning forest's edges among ``(edges,)`` ends, listed shortest first.

    Boruvka's method: every component takes its shortest outgoing edge, so their number halves in each round.
    """
    positions, chosen = torch.arange(len(first), device=first.device), [first[:0]]
    nodes = torch.arange(n_nodes, device=first.device)
    while len(first):
        order = torch.arange(len(first), device=first.device)
        best = torch.full_like(nodes, len(first)).scatter_reduce_(0, first, order, "amin")
        best.scatter_reduce_(0, second, order, "amin")
        edge = best.clamp_max(len(first) - 1)
        parents = (first[edge] + second[edge] - nodes).where(best < len(first), nodes)
        # Two components that chose each other share one edge; the lower becomes the root.
        parents = nodes.where((parents[parents] == nodes) & (nodes < parents), parents)
        chosen.append(positions[edge[parents != nodes]])
        parents = tree_roots(parents)
        first, second = parents.index_select(0, first), parents.index_select(0, second)
        outgoing = (first != second).nonzero()[:, 0]
        first, second, positions = (values.index_select(0, outgoing) for values in (first, second, positions))
    return torch.cat(chosen)


@dataclass(eq=False, repr=False)
class KNNGraph(NeighborEstimator):
    """The growth of the ``k``-neighbour graph from ``n / 4`` points to ``n`` (Carter et al., 2010).

    scikit-dimension bootstraps a few tiny samples and rounds to a whole number. Here the length is averaged
    over all subsamples exactly, so the estimate is not random, and it is not rounded.

    Parameters
    ----------
    k : int, default=2
        The neighbours of each point.
    power : float, default=1.0
        The exponent of the edge lengths.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.KNNGraph().fit(X).dimension_))
    3
    """

    k: int = 2
    power: float = 1.0

    def _ranks(self) -> tuple[int, int]:
        return 4 * check_count(self.k, "k") + 24, self.k + 2

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("KNNGraph", neighborhood.distances[..., : 2 * self.k], neighborhood)
        power = check_number(self.power, "power", 0, 8)
        lengths = (
            neighborhood.distances
            * sparse_weights(neighborhood.distances, neighborhood.valid, group)[..., None]
        )
        edges = masked_mean(lengths.mT**power, neighborhood.valid[..., None, :], group)
        shares = torch.logspace(-2, 0, _SIZES, base=2, dtype=edges.dtype, device=edges.device)
        return {"dimension_": growth_dimension(shares, thinned_edges(edges, self.k, shares), power)}


@dataclass(eq=False, repr=False)
class PH(NeighborEstimator):
    """The persistent-homology dimension (Schweinhart, 2020), from ``n / 2`` points to ``n``.

    The lifetimes of degree-0 persistence are the edges of the minimum spanning tree. scikit-dimension builds
    it on the full distance matrix. Here it spans the graph of 24 neighbours, which holds the same edges
    except for bridges between separate clusters; those don't shrink with more points, and would inflate the
    estimate.

    Parameters
    ----------
    power : float, default=1.0
        The exponent of the lifetimes.
    n_subsamples : int, optional
        How many random halves of the points to span; by default 32, and more below 256 points. They come
        in complementary pairs, in which most of the sampling error cancels.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.PH().fit(X).dimension_))
    3
    """

    power: float = 1.0
    n_subsamples: int | None = None

    _sums_over_ranks = False

    def _ranks(self) -> tuple[int, int]:
        if self.max_queries is not None:
            raise ValueError("PH spans all the points, so it takes no max_queries; pass a subsample instead.")
        return _TREE_NEIGHBORS, 5

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("PH", neighborhood.distances[..., :2], neighborhood)
        power, device = check_number(self.power, "power", 0, 8), neighborhood.distances.device
        valid = neighborhood.valid.view(-1, neighborhood.valid.shape[-1])
        n_clouds, n_rows = valid.shape
        nodes = torch.arange(valid.numel(), device=device).view(n_clouds, n_rows, 1)
        ends = neighborhood.indices.view(n_clouds, n_rows, -1) + nodes[:, :1]
        lengths = neighborhood.distances.view_as(ends)
        # Of an edge that both its ends list, one copy is enough.
        once = valid[..., None] & ((nodes < ends) | (lengths >= lengths[..., -1].flatten()[ends]))
        lengths, order = lengths[once].sort()
        first, second = nodes.expand_as(ends)[once][order], ends[once][order]
        weights = sparse_weights(neighborhood.distances, neighborhood.valid).flatten()
        lengths *= torch.minimum(weights[first], weights[second])

        wanted = max(_HALVES, _SPANNED_ROWS >> n_rows.bit_length())
        n_splits = -(
            -check_count(wanted if self.n_subsamples is None else self.n_subsamples, "n_subsamples", 2) // 2
        )
        check_memory(16 * n_splits * (n_rows + 8 * n_clouds), f"{2 * n_splits:,} subsamples", device)
        # Each cloud gets the same keys for its first rows, so that a batch equals a loop, padded or not.
        keys = torch.rand(n_rows, n_splits, generator=self._generator(), dtype=torch.float64, device="cpu")

        def totals(sides: Tensor) -> Tensor:
            """The trees' ``(clouds, 2)`` lengths and edges, within each side of ``(splits, nodes)``."""
            split, edge = (sides.index_select(1, first) == sides.index_select(1, second)).nonzero().T
            # The subsamples are the separate components of one graph.
            starts = split * valid.numel()
            edge = edge[spanning_forest(first[edge] + starts, second[edge] + starts, sides.numel())]
            terms = torch.stack([lengths[edge] ** power, torch.ones_like(lengths[edge])], 1)
            return terms.new_zeros(n_clouds, 2).index_put_((first[edge] // n_rows,), terms, accumulate=True)

        halves = lengths.new_zeros(n_clouds, 2)
        for part in chunks(n_splits, 32 * len(lengths), device):
            shuffles = keys.T[part].to(device).argsort(1)[:, None].expand(-1, n_clouds, -1)
            odd = valid.expand_as(shuffles).gather(2, shuffles).cumsum(2) % 2 == 1
            halves += totals(torch.empty_like(odd).scatter_(2, shuffles, odd).flatten(1))
        sums = torch.stack([halves, totals(valid.view(1, -1))], 1)
        dimension = growth_dimension(sums.new_tensor([0.5, 1]), sums[..., 0] / sums[..., 1], power)
        return {"dimension_": dimension.view(neighborhood.n_points.shape)}
