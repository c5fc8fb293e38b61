"""The neighbour graph, arranged so that points with no edge between them are updated together."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchid.numerics import tree_roots

# A GPU adds up one point's neighbours in one thread, so longer lists than this are summed in pieces.
_LONGEST_LIST = 64


@dataclass(frozen=True)
class SymmetricSum:
    """For a run of points, sums over the other ends of their edges in both directions."""

    rows: slice
    sums: list[tuple[Tensor, Tensor, Tensor]]
    """Successive ragged sums, as (indices, offsets, weights): one, or two if the run holds a hub."""

    @classmethod
    def of_runs(cls, neighbors: Tensor, bounds: list[int]) -> list[Self]:
        """For the runs between the ``bounds``, in the graph of ``(points, q)`` neighbours."""
        (tails, heads), n_points = edge_list(neighbors), len(neighbors)
        # Two points that are each other's neighbours take one entry, of weight 2.
        both_ways = torch.cat([tails * n_points + heads, heads * n_points + tails])
        pairs, weights = both_ways.unique(return_counts=True)
        offsets = torch.searchsorted(pairs, n_points * torch.arange(n_points + 1, device=pairs.device))
        others = pairs % n_points
        return [
            cls(slice(a, b), _ragged_sums(others, offsets[a : b + 1], weights)) for a, b in pairwise(bounds)
        ]

    @classmethod
    def of(cls, neighbors: Tensor) -> Self:
        """For all the points."""
        return cls.of_runs(neighbors, [0, len(neighbors)])[0]

    def __call__(self, values: Tensor) -> Tensor:
        """``(points, width)`` float32 values to their ``(rows, width)`` sums."""
        for indices, offsets, weights in self.sums:
            values = embedding_bag(
                indices, values, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
            )
        return values


@dataclass(frozen=True)
class ColouredGraph:
    """A directed neighbour graph whose points are renumbered by colour."""

    order: Tensor
    """``(points,)`` original number of each point."""
    position: Tensor
    """``(points,)`` new number of each original point."""
    neighbors: Tensor
    """``(points, q)``, in the new numbering."""
    colours: list[SymmetricSum]
    """Runs of points with no edge between them."""


def colour_graph(
    neighbors: Tensor, generator: torch.Generator, places: Tensor | None = None
) -> ColouredGraph:
    """Arrange the graph of ``(points, q)`` neighbour indices for the sweep.

    Within a colour the points follow their ``(points,)`` ``places``. Any coordinate will do: it keeps the
    neighbours of successive points in the cache.
    """
    colour = greedy_colours(neighbors, generator)
    order = torch.arange(len(colour), device=colour.device) if places is None else places.argsort(stable=True)
    order = order[colour[order].argsort(stable=True)]
    position = order.argsort()
    neighbors = position[neighbors[order]]
    runs = SymmetricSum.of_runs(neighbors, [0, *colour.bincount().cumsum(0).tolist()])
    return ColouredGraph(order, position, neighbors, runs)


def plain_graph(neighbors: Tensor) -> ColouredGraph:
    """The graph as it is, without colours, for one component: that has no labels to draw."""
    order = torch.arange(len(neighbors), device=neighbors.device)
    return ColouredGraph(order, order, neighbors, [])


def edge_list(neighbors: Tensor) -> tuple[Tensor, Tensor]:
    """The two ``(points * q,)`` ends of the directed edges."""
    rows = torch.arange(len(neighbors), device=neighbors.device)
    return rows[:, None].expand_as(neighbors).flatten(), neighbors.flatten()


def net_outflow(neighbors: Tensor) -> Tensor:
    """``(points,)`` edges that leave each point, less those that arrive."""
    heads, leaving = neighbors.flatten(), torch.full_like(neighbors[:, 0], neighbors.shape[1])
    return leaving.index_add_(0, heads, torch.full_like(heads, -1))


def _ragged_sums(others: Tensor, offsets: Tensor, weights: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    entries = slice(int(offsets[0]), int(offsets[-1]))
    indices, weights = others[entries].int(), weights[entries].float()
    offsets = (offsets - entries.start).int()
    longest = int(offsets.diff().max())
    if longest <= _LONGEST_LIST:
        return [(indices, offsets, weights)]
    like: dict[str, Any] = {"dtype": offsets.dtype, "device": offsets.device}
    pieces = torch.cat([offsets, torch.arange(0, len(indices), math.isqrt(longest), **like)]).unique()
    numbers, starts = torch.arange(len(pieces) - 1, **like), torch.searchsorted(pieces, offsets).int()
    return [(indices, pieces, weights), (numbers, starts, weights.new_ones(len(numbers)))]


def greedy_colours(neighbors: Tensor, generator: torch.Generator) -> Tensor:
    """``(points,)`` colours that differ across every edge, given in order of falling degree.

    Each round colours all points that wait for no neighbour (Jones and Plassmann). A hub goes first, so it
    costs its neighbours one colour, however many they are.
    """
    n_points, device = len(neighbors), neighbors.device
    tails, heads = edge_list(neighbors)
    shuffle = torch.randperm(n_points, generator=generator, device=device)
    priority = heads.bincount(minlength=n_points) * n_points + shuffle
    forward = priority[tails] > priority[heads]
    first, by_first = torch.where(forward, tails, heads).sort()
    later = torch.where(forward, heads, tails)[by_first]
    n_later, waiting = first.bincount(minlength=n_points), later.bincount(minlength=n_points)
    starts = n_later.cumsum(0) - n_later
    colours = torch.zeros_like(waiting)
    taken = torch.zeros(n_points, 16, dtype=torch.uint8, device=device)
    while len(ready := (waiting == 0).nonzero()[:, 0]):
        colours[ready] = chosen = taken[ready].min(1).indices
        if chosen.max() == taken.shape[1] - 1:
            taken = torch.cat([taken, torch.zeros_like(taken)], 1)
        counts = n_later[ready]
        owner = torch.repeat_interleave(counts)
        edges = (starts[ready] - counts.cumsum(0) + counts)[owner] + torch.arange(len(owner), device=device)
        released = later[edges]
        taken[released, chosen[owner]] = 1
        waiting.index_add_(0, released, torch.full_like(released, -1))
        waiting[ready] = -1
    return colours


def connected_components(tails: Tensor, heads: Tensor, n_points: int) -> Tensor:
    """``(points,)`` numbers from 0, equal exactly where the edges connect two points."""
    parent = torch.arange(n_points, device=tails.device)
    if len(tails) == 0:
        return parent
    parent.scatter_reduce_(0, torch.maximum(tails, heads), torch.minimum(tails, heads), "amin")
    parent = tree_roots(parent)
    # Each tree becomes one point of a smaller graph.
    roots = (parent == torch.arange(n_points, device=tails.device)).cumsum(0)
    tree = roots.index_select(0, parent) - 1
    tails, heads = tree.index_select(0, tails), tree.index_select(0, heads)
    apart = (tails != heads).nonzero()[:, 0]
    merged = connected_components(tails.index_select(0, apart), heads.index_select(0, apart), int(roots[-1]))
    return merged.index_select(0, tree)


def smooth(values: Tensor, neighbors: Tensor, steps: int) -> Tensor:
    """``(points, width)`` values, replaced ``steps`` times by their mean over each point's neighbours."""
    for _ in range(steps):
        values = embedding_bag(neighbors, values, mode="mean")
    return values


def segment_sums(values: Tensor, index: Tensor, n_segments: int) -> Tensor:
    """Sums of ``values`` by ``index``, which repeat exactly on a GPU because they are made in integers."""
    scale = 2.0**62 / values.abs().sum().clamp(min=1)
    fixed = torch.zeros(n_segments, dtype=torch.int64, device=values.device)
    return fixed.index_add_(0, index, (values * scale).long()).to(values.dtype) / scale
