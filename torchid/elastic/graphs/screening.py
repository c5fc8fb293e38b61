"""Scoring every candidate rewrite of a graph in one batch.

A rewrite changes the energy only through its sites: their positions and the sums of their neighbours'.
In those few coordinates z the change is a quadratic f with Hessian 2Q and gradient 2g. If A is the graph's
linear system, and H is the inverse of A seen in the same coordinates, then letting *all* nodes relax leaves

    f(z) - g' H (I + Q H)^-1 g.

So one inverse serves every candidate, and each then needs a 6 x 6 solve. The points keep their owners, except
for those that a new node captures. The arrays are tiny, so this runs in NumPy, whose calls cost least.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from torchid.elastic.assignment import sum_by_owner
from torchid.elastic.graphs.grammar import NEW, Graph, Rewrites

# A merge is scored as a spring this many times stiffer than a node's others. More would lose to rounding.
_GLUE = 3e4


@lru_cache(maxsize=64)
def _rule(
    slots: int, cut: tuple[tuple[int, int], ...], link: tuple[tuple[int, int], ...], merge: bool
) -> np.ndarray:
    """``(3, slots, slots)``: the change of adjacency, which slot inherits whose edges, and the glue."""
    rule = np.zeros((3, slots, slots))
    for sign, pairs in ((-1, cut), (1, link)):
        for a, b in pairs:
            rule[0, a, b] = rule[0, b, a] = sign
    rule[1] = np.eye(slots)
    if merge:
        rule[1, :2, 0] = 0, 1
        rule[2, :2, :2] = [[1, -1], [-1, 1]]
    return rule


class ScoredRewrites:
    """The valid rewrites of a graph of M nodes, padded to one number of slots.

    Attributes
    ----------
    sites : ndarray of shape (candidates, slots)
        M is the new node, in the last slot, and M + 1 is padding.
    rules : ndarray of shape (candidates, 3, slots, slots)
        As from `_rule`.
    rewrites : ndarray of shape (candidates,)
        The `Rewrites` that each came from.
    growth : ndarray of shape (candidates,)
        The change in the number of nodes. Those that add one come first.
    positions : ndarray of shape (growing candidates, features)
        Where they add it.
    """

    def __init__(self, graph: Graph, proposals: Sequence[Rewrites], n_fixed: int) -> None:
        size = len(graph.nodes)
        if not all(isinstance(proposal, Rewrites) for proposal in proposals):
            raise ValueError("Each operation of a grammar must return Rewrites.")
        if any(p.sites.size and not 0 <= p.sites.min() <= p.sites.max() < size for p in proposals):
            raise ValueError(f"The sites of Rewrites must be nodes of the graph: 0 to {size - 1}.")
        proposals = sorted(proposals, key=lambda proposal: proposal.position is None)
        slots = max(2, *(p.sites.shape[1] + (p.position is not None) for p in proposals))
        counts = [len(p.sites) for p in proposals]
        sites, start = np.full((sum(counts), slots), size + 1), 0
        for p, count in zip(proposals, counts, strict=True):
            sites[start : start + count, : p.sites.shape[1]] = p.sites
            start += count
        growth = np.array([(p.position is not None) - p.merge for p in proposals]).repeat(counts)
        positions = np.concatenate(
            [graph.nodes[:0], *(p.position for p in proposals if p.position is not None)]
        )
        sites[: len(positions), -1] = size
        rules = np.array([_rule(slots, tuple(p.cut), tuple(p.link), p.merge) for p in proposals]).repeat(
            counts, 0
        )

        # An edge can be cut only if it is there, and be made, by a link or a merge, only if it is not.
        adjacency = np.zeros((size + 2, size + 2))
        adjacency[:size, :size] = graph.adjacency
        after = adjacency[sites[:, :, None], sites[:, None]] + rules[:, 0]
        valid = (after * after == after).all((1, 2))
        merging = (growth < 0).nonzero()[0]
        gone, kept = sites[merging, :2].T
        valid[merging] &= (gone >= n_fixed) & ~(adjacency[gone] * adjacency[kept]).any(1)
        self.sites, self.rules, self.growth = sites[valid], rules[valid], growth[valid]
        self.rewrites = np.array(proposals).repeat(counts)[valid]
        self.positions = positions[valid[: len(positions)]]
        self.graph, self.adjacency, self.n_fixed = graph, adjacency[:, :size], n_fixed

    def capture(
        self, gains: np.ndarray, owner: np.ndarray, moments: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What each new node takes: the fall in energy, and the ``(slots, features + 1)`` change of sums.

        ``gains`` are the ``(growing candidates, points)`` falls in squared distance on going to the new node.
        ``moments`` are the ``(points, features + 1)`` weighted coordinates, then the weights.
        """
        (count, n_points), slots = gains.shape, self.sites.shape[1]
        flat = (gains > 0).ravel().nonzero()[0]
        candidate, point = np.divmod(flat, n_points)
        taken, donor = moments.take(point, 0), owner[point]
        slot = candidate * slots + (slots - 1)
        for k in range(slots - 1):
            slot -= (self.sites[:, k][candidate] == donor) * (slots - 1 - k)
        sums = sum_by_owner(torch.from_numpy(taken), torch.from_numpy(slot), max(1, count * slots)).numpy()
        transfer = -np.eye(slots)
        transfer[-1] = 1
        moved = transfer @ sums[: count * slots].reshape(count, slots, moments.shape[1])
        return np.bincount(candidate, gains.ravel()[flat] * taken[:, -1], count), moved

    def changes(
        self,
        inverse: np.ndarray,
        fall: np.ndarray,
        moved: np.ndarray,
        stretch: float,
        bend: float,
        penalty: float,
    ) -> np.ndarray:
        """``(candidates,)`` change in energy, from the inverse of A and the results of `capture`."""
        graph, sites, (count, slots), growing = self.graph, self.sites, self.sites.shape, len(self.positions)
        size, eye, diagonal = len(graph.nodes), np.eye(slots), np.arange(slots)
        basis = np.concatenate([np.eye(size + 2, size), self.adjacency])
        index = np.concatenate([sites, sites + (size + 2)], 1)
        spread = torch.from_numpy(basis)
        H = (spread @ torch.from_numpy(inverse) @ spread.mT).numpy()
        # The new node enters held by a unit spring, which Q takes away again.
        H[size, size] = 1
        H = H.take(index[:, :, None] * len(H) + index[:, None])
        z = (spread @ torch.from_numpy(graph.nodes)).numpy().take(index, 0)
        z[:growing, slots - 1] = self.positions

        change, inherit, glue = self.rules.swapaxes(0, 1)
        gained = change.sum(2)
        before = self.adjacency.sum(1)[sites]
        after = (inherit @ (before + gained)[..., None])[..., 0]
        # The stars of the sites, first as they were and then as they will be.
        stars = np.zeros((count, 2 * slots, 2 * slots))
        stars[:, :slots, slots:], stars[:, slots:] = eye, np.concatenate([inherit @ change, inherit], 2)
        degrees = np.concatenate([before, after], 1)
        stars = np.tile(np.eye(slots, 2 * slots), (2, 1)) - stars / np.maximum(degrees, 1)[..., None]
        moduli = (degrees > 1) * np.repeat([-bend, bend], slots)
        Q = (stars * moduli[..., None]).swapaxes(1, 2) @ stars
        Q[:, :slots, :slots] += stretch * (gained[..., None] * eye - change)
        Q[:, :slots, :slots] += _GLUE * (stretch + bend + 1 / size) * glue

        g = Q @ z
        energy = np.einsum("ckd,ckd->c", g, z)
        energy[:growing] -= fall
        g[:growing, :slots] += moved[..., -1:] * z[:growing, :slots] - moved[..., :-1]
        Q[:growing, diagonal, diagonal] += moved[..., -1] - (1 - 1e-9) * eye[-1]
        system = torch.from_numpy(H @ Q + np.eye(2 * slots))
        compliance = torch.linalg.solve_ex(system, torch.from_numpy(H))[0].numpy()
        energy -= np.einsum("ckd,ckd->c", compliance @ g, g)
        if penalty:
            tail, head = graph.arcs.T
            squares = np.bincount(tail, np.square(graph.nodes[tail] - graph.nodes[head]).sum(1), size + 2)
            forks = after * np.maximum(after - 2, 0) - before * np.maximum(before - 2, 0)
            energy += penalty * (forks * squares[sites] / np.maximum(before, 1)).sum(1)
        return energy

    def apply(self, chosen: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The nodes and adjacency after some rewrites that share no site. Nodes keep their order."""
        graph, growing = self.graph, [c for c in chosen if c < len(self.positions)]
        size, total = len(graph.nodes), len(graph.nodes) + len(growing)
        nodes = np.concatenate([graph.nodes, self.positions[growing]])
        adjacency, gone = np.zeros((total, total)), []
        adjacency[:size, :size] = graph.adjacency
        for c in chosen:
            sites, rewrite = self.sites[c].tolist(), self.rewrites[c]
            if rewrite.position is not None:
                sites[NEW] = size + growing.index(c)
            for present, pairs in enumerate((rewrite.cut, rewrite.link)):
                for a, b in pairs:
                    adjacency[sites[a], sites[b]] = adjacency[sites[b], sites[a]] = present
            if rewrite.merge:
                old, kept = sites[:2]
                adjacency[kept] = adjacency[:, kept] = adjacency[kept] + adjacency[old]
                if kept >= self.n_fixed:
                    nodes[kept] = (nodes[kept] + nodes[old]) / 2
                gone.append(old)
        if not gone:
            return nodes, adjacency
        keep = np.array([node for node in range(total) if node not in gone])
        return nodes.take(keep, 0), adjacency.take(keep, 0).take(keep, 1)
