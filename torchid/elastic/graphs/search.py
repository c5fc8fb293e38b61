"""Growing a graph by a grammar, on a summary of the data.

Each round scores all rewrites in one batch, combines the best into a few rival graphs of the next size, and
fits them side by side by EM. A rival may also remove a node or move an edge, so a round can undo a mistake.
The summary is small and the work is a chain of small decisions, so it runs on the host.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchid.elastic.assignment import assign, closeness, sum_by_owner
from torchid.elastic.data import Rows
from torchid.elastic.graphs.grammar import Graph, Operation
from torchid.elastic.graphs.screening import ScoredRewrites
from torchid.elastic.solver import ElasticMatrix, anchors, best_nodes

# How many rivals of each kind a round fits: additions alone, with a rewiring, and with a removal.
_ADDITIONS, _REWIRINGS, _SWAPS = 4, 2, 3
# The strides of the EM steps in each stage of successive halving, and how many rivals survive it.
_HALVINGS = (((1.0, 1.7), 3), ((1.7, 1.7, 1.0), 1))
_NODES_PER_ADDITION = 5
# A round costs more on a larger graph, so the gain that earns another is per node.
_POLISH_ROUNDS, _POLISH_GAIN = 8, 1e-5


@dataclass
class Stage:
    """A fitted graph: its energy with the branching penalty, its matrix L, and the cells' owners."""

    nodes: Tensor
    adjacency: np.ndarray
    n_rewrites: int
    cost: float
    matrix: Tensor
    near: Tensor
    owner: Tensor

    @property
    def edges(self) -> np.ndarray:
        return np.argwhere(np.triu(self.adjacency))


@dataclass
class Search:
    """The search for a graph on weighted ``cells``. The first ``n_fixed`` nodes neither move nor go."""

    cells: Rows
    grammar: Sequence[Operation]
    stretch: float
    bend: float
    penalty: float = 0.0
    radius: float = math.inf
    n_fixed: int = 0

    def __post_init__(self) -> None:
        self.rows, self.weights = self.cells.take(slice(None)).cpu(), self.cells.masses.cpu()
        self.weighted = self.rows * self.weights[:, None]

    def _anchors(self, size: int) -> Tensor:
        return anchors(size, self.n_fixed, self.stretch + self.bend, self.rows.device)

    def matrices(self, adjacency: np.ndarray) -> tuple[Tensor, Tensor]:
        """The matrix L of ``(graphs, nodes, nodes)`` primitive elastic graphs, plain and penalised."""
        degrees, eye = adjacency.sum(-1, keepdims=True), np.eye(adjacency.shape[-1])
        laplacian = degrees * eye - adjacency
        stars = torch.from_numpy(laplacian * ((degrees > 1) / np.maximum(degrees, 1)))
        matrix = torch.baddbmm(
            torch.from_numpy(laplacian), stars.mT, stars, beta=self.stretch, alpha=self.bend
        )
        if not self.penalty:
            return matrix, matrix
        extra = self.penalty * adjacency * (np.maximum(degrees, degrees.swapaxes(1, 2)) - 2).clip(0)
        return matrix, matrix + torch.from_numpy(extra.sum(-1, keepdims=True) * eye - extra)

    def start(self, nodes: Tensor, edges: np.ndarray, n_rewrites: int) -> Stage:
        """Fit a starting graph."""
        adjacency = np.zeros((len(nodes), len(nodes)))
        adjacency[edges, edges[:, ::-1]] = 1
        return self.best_of([(nodes.cpu().numpy(), adjacency, n_rewrites)])

    def best_of(self, rivals: Sequence[tuple[np.ndarray, np.ndarray, int]]) -> Stage:
        """Fit graphs of one size, given as nodes, adjacency and number of rewrites, and return the best."""
        nodes = torch.from_numpy(np.array([rival[0] for rival in rivals]))
        matrix, ranking = self.matrices(np.array([rival[1] for rival in rivals]))
        size, alive = nodes.shape[1], torch.arange(len(rivals), device="cpu")
        anchor = self._anchors(size)
        near, owner = assign(closeness(self.rows, nodes), self.radius)
        for strides, survivors in _HALVINGS:
            count, system = len(alive), ElasticMatrix([matrix])
            weighted = self.weighted.expand(count, -1, -1).flatten(0, 1)
            offsets = torch.arange(0, count * (size + 1), size + 1, device="cpu")[:, None]
            for stride in strides:
                sums = sum_by_owner(weighted, (owner + offsets).view(-1), count * (size + 1))
                nodes = nodes.lerp(
                    best_nodes(system, sums.view(count, size + 1, -1)[:, :-1], nodes, anchor, 0), stride
                )
                near, owner = assign(closeness(self.rows, nodes), self.radius)
            costs = (ranking @ nodes * nodes).sum((1, 2)) - near @ self.weights
            costs, best = costs.topk(min(count, survivors), largest=False)
            alive, nodes, matrix, ranking, near, owner = (
                values.index_select(0, best) for values in (alive, nodes, matrix, ranking, near, owner)
            )
        _, adjacency, n_rewrites = rivals[int(alive)]
        return Stage(nodes[0], adjacency, n_rewrites, float(costs), matrix[0], near[0], owner[0])

    def score(self, stage: Stage) -> tuple[ScoredRewrites, np.ndarray]:
        """All the rewrites that the grammar proposes, and the change in cost that each promises."""
        size, n_features = stage.nodes.shape
        nodes, owner, weights = stage.nodes.numpy(), stage.owner.numpy(), self.weights.numpy()
        points, observed = self.rows.numpy()[:, :n_features], self.rows.numpy()[:, n_features + 2 :]
        if observed.size:
            points = points + (1 - observed) * nodes[owner.clip(max=size - 1)]
        moments = np.column_stack([points * weights[:, None], weights])
        sums = sum_by_owner(torch.from_numpy(moments), stage.owner, size + 1)[:-1]
        masses = sums[:, -1:].numpy()
        centroids = np.divide(sums[:, :-1].numpy(), masses, out=nodes.copy(), where=masses > 0)
        outposts, order = np.concatenate([nodes, nodes[:1]]), (-stage.near.numpy() * weights).argsort()
        last = np.full(size + 1, -1)
        np.maximum.at(last, owner[order], np.arange(len(order)))
        outposts[last >= 0] = points[order[last[last >= 0]]]
        graph = Graph(nodes, stage.adjacency, centroids, outposts[:-1])

        candidates = ScoredRewrites(graph, [operation(graph) for operation in self.grammar], self.n_fixed)
        gains = closeness(self.rows, torch.from_numpy(candidates.positions)).sub_(stage.near).numpy()
        solve = ElasticMatrix([stage.matrix]).factorize(sums[:, -1] + self._anchors(size))
        inverse = solve(torch.from_numpy(np.eye(size))).numpy()
        captured = candidates.capture(gains, owner, moments)
        return candidates, candidates.changes(inverse, *captured, self.stretch, self.bend, self.penalty)

    def advance(self, stage: Stage, n_added: int) -> Stage | None:
        """The best graph found with ``n_added`` more nodes, or ``None`` if the grammar offers none."""
        candidates, changes = self.score(stage)
        plans = _plans(candidates, changes, n_added)
        rivals = [(*candidates.apply(plan), stage.n_rewrites + len(plan)) for plan in plans]
        return self.best_of(rivals) if rivals else None

    def grow(self, stage: Stage, n_nodes: int) -> Iterator[Stage]:
        """The graphs on the way to ``n_nodes``. A round adds up to a fifth more nodes."""
        while (size := len(stage.nodes)) < n_nodes:
            n_added = min(n_nodes - size, max(1, size // _NODES_PER_ADDITION))
            grown = self.advance(stage, n_added) or self.advance(stage, 1)
            if grown is None:
                raise ValueError(f"The grammar has no way to add a node to this graph of {size} nodes.")
            yield (stage := grown)

    def polish(self, stage: Stage) -> Stage:
        """Rewrite at a constant size for as long as that helps."""
        for _ in range(_POLISH_ROUNDS):
            rival = self.advance(stage, 0)
            if rival is None or (gain := 1 - rival.cost / stage.cost) <= 1e-6:
                break
            stage = rival
            if gain < _POLISH_GAIN * len(stage.nodes):
                break
        return stage


def _plans(candidates: ScoredRewrites, changes: np.ndarray, n_added: int) -> list[list[int]]:
    """Promising sets of rewrites that share no site and add ``n_added`` nodes in all."""
    order, size = changes.argsort(kind="stable"), len(candidates.graph.nodes)
    growth, sites, change = candidates.growth[order], candidates.sites.tolist(), changes.tolist()
    adding, keeping, removing = (order[growth == kind].tolist() for kind in (1, 0, -1))

    def used(plan: list[int]) -> set[int]:
        return {site for c in plan for site in sites[c] if site < size}

    def completed(plan: list[int], count: int) -> list[int] | None:
        """The plan with the best ``count`` additions that fit beside it."""
        taken, goal = used(plan), len(plan) + count
        for c in adding:
            if len(plan) == goal:
                break
            if taken.isdisjoint(sites[c]):
                plan.append(c)
                taken |= used([c])
        return plan if len(plan) == goal else None

    plans = [completed([c], n_added - 1) for c in adding[:_ADDITIONS]] if n_added else []
    plans += [completed([c], n_added) for c in keeping[:_REWIRINGS]]
    n_swaps = _SWAPS + _ADDITIONS * (not n_added)
    pairs = [(a, r) for a in adding[:4] for r in removing[:4] if used([a]).isdisjoint(sites[r])]
    pairs.sort(key=lambda pair: change[pair[0]] + change[pair[1]])
    swaps: dict[frozenset[int], list[int]] = {}
    for pair in pairs:
        if len(swaps) < n_swaps and (plan := completed(list(pair), n_added)):
            swaps[frozenset(plan)] = plan
    plans += swaps.values()
    return list({frozenset(plan): plan for plan in plans if plan}.values())
