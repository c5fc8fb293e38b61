"""Running the chains: burn-in, draws with label switching resolved, and a length that adapts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from torchid.cuda_graphs import CudaGraphStep
from torchid.distributed import Group, all_reduce_sum, gather_rows
from torchid.mixture.mcmc.diagnostics import settled
from torchid.mixture.mcmc.moves import flip_clusters
from torchid.mixture.mcmc.sweep import Chains
from torchid.mixture.priors import StickBreaking

# Sweeps from one cluster move, and one matching of the labels, to the next.
_ROUND = 25
# Labellings kept over all chains: the most, the fewest, and the bytes that they may fill between those.
_MOST_LABELLINGS, _FEWEST_LABELLINGS, _LABELLING_BYTES = 512, 32, 2**23
# Chains agree if they deviate by less than this on a log dimension or zeta, and on a share of the points.
_TOLERANCE, _SHARE_TOLERANCE = 0.01, 0.02


@dataclass(frozen=True, eq=False)
class Samples:
    """What is kept of a run, in memory linear in the number of points.

    Attributes
    ----------
    traces : dict of Tensor of shape (chains, draws, ...)
        "dimensions" and "weights" have a last axis of segments.
    visits : Tensor of shape (points, segments)
        The draws that put each point in each segment.
    labellings : Tensor of shape (chains, some draws, points)
        uint8 components, as they were sampled.
    """

    traces: dict[str, Tensor]
    visits: Tensor
    labellings: Tensor

    def __len__(self) -> int:
        return self.traces["dimensions"].shape[1]

    def then(self, later: "Samples") -> "Samples":
        """These draws followed by later ones of the same chains."""
        traces = {name: torch.cat([trace, later.traces[name]], 1) for name, trace in self.traces.items()}
        n_chains, _, n_points = self.labellings.shape
        limit, parts = _labellings_per_chain(n_chains, n_points), []
        for part in (self, later):
            share = max(1, limit * len(part) // (len(self) + len(later)))
            parts.append(part.labellings[:, :: math.ceil(part.labellings.shape[1] / share)])
        return Samples(traces, self.visits + later.visits, torch.cat(parts, 1))

    def probabilities(self) -> Tensor:
        """``(points, segments)``."""
        return self.visits / self.visits.sum(1, keepdim=True)

    def used(self) -> Tensor:
        """``(segments,)``, true for those that are the likeliest of some point."""
        return self.visits.max(1).indices.bincount(minlength=self.visits.shape[1]) > 0

    def occupancy(self) -> dict[int, float]:
        """The share of the draws with each number of occupied components."""
        counts = self.traces["n_occupied"].flatten().bincount().tolist()
        return {number: count / sum(counts) for number, count in enumerate(counts) if count}

    def converged(self) -> bool:
        """Whether the chains agree on zeta, and on the size and dimension of every segment.

        A Dirichlet process has no lasting components, and may cut one manifold anywhere, so there they must
        agree on the distribution of the dimension over the points instead.
        """
        names = ("zeta", "log_dimension_mean", "log_dimension_variance")
        checks = [settled(self.traces[name], _TOLERANCE) for name in names if name in self.traces]
        if "log_dimension_mean" not in self.traces:
            weights, logs = self.traces["weights"], self.traces["dimensions"].log()
            checks.append(settled(weights, _SHARE_TOLERANCE))
            # The dimension of a small segment is known, and needed, less closely.
            checks.append(settled(logs * weights.mean((0, 1)).sqrt(), _TOLERANCE))
        return all(check.all() for check in checks)


def _labellings_per_chain(n_chains: int, n_points: int) -> int:
    return math.ceil(min(max(_LABELLING_BYTES // n_points, _FEWEST_LABELLINGS), _MOST_LABELLINGS) / n_chains)


class Runner:
    """Advances this rank's chains, and pools their draws with those of the other ranks.

    Each chain's components are matched, by their overlap, to those of the ``(points,)`` labels ``pivot``.
    """

    def __init__(self, chains: Chains, pivot: Tensor, group: Group, bar: Any) -> None:
        self.chains, self.pivot, self.group, self.bar = chains, pivot, group, bar
        self.n_sweeps = 0
        self._sweep: Callable[[], None] = chains.sweep
        # With one component a sweep may have nothing to capture.
        if len(chains.counts) > 1:
            self._sweep = CudaGraphStep(chains.sweep, pivot.device, chains.generator)

    def burn(self, n_sweeps: int) -> None:
        """Advance without keeping anything."""
        for _ in range(n_sweeps):
            self._advance()

    def adapt(self, length: int, thin: int, max_sweeps: int) -> Samples:
        """Keep ``length`` draws; until they converge, treat them as burn-in and keep twice as many."""
        while True:
            self.repivot()
            draws = self.keep(length, thin)
            length = min(2 * length, (max_sweeps - self.n_sweeps) // thin)
            if length < len(draws) or draws.converged():
                return draws

    def repivot(self) -> None:
        """Match later draws to the present labels of the first chain."""
        self.pivot = gather_rows(self.labels()[:1], self.group)[0]

    def labels(self) -> Tensor:
        """``(chains, points)`` present labels, in the points' original order."""
        return self.chains.labels().index_select(1, self.chains.graph.position)

    def keep(self, n_draws: int, thin: int) -> Samples:
        """Keep every ``thin``-th of the next ``n_draws * thin`` sweeps."""
        chains = self.chains
        n_points, n_segments, n_chains = chains.members.shape
        all_chains = int(all_reduce_sum(torch.tensor(n_chains, device=self.pivot.device), self.group))
        stride = math.ceil(n_draws / _labellings_per_chain(all_chains, n_points))
        pivot = self.pivot[chains.graph.order]
        visits = chains.members.new_zeros(n_segments, n_points)
        recent = torch.zeros_like(chains.members)
        states, matched, labellings, first = [], [], [], 0
        for draw in range(n_draws):
            self.burn(thin)
            recent += chains.members
            states.append(chains.state.clone())
            if (n_draws - 1 - draw) % stride == 0:
                labellings.append(self.labels().byte())
            if draw == n_draws - 1 or self.n_sweeps // _ROUND != (self.n_sweeps + thin) // _ROUND:
                matching = self._match(recent, pivot)
                # The visits are small whole numbers, which a product of any precision keeps exact.
                visits += matching.flatten(1).float() @ recent.flatten(1).T
                totals = chains.unpack(torch.stack(states[first:]))[0]
                matched.append(torch.einsum("skc,tjkc->jcts", matching, totals))
                recent.zero_()
                first = draw + 1
        traces = self._traces(torch.stack(states), *torch.cat(matched, 2))
        return Samples(
            {name: gather_rows(trace.contiguous(), self.group) for name, trace in traces.items()},
            all_reduce_sum(visits.T[chains.graph.position], self.group),
            gather_rows(torch.stack(labellings, 1), self.group),
        )

    def _advance(self) -> None:
        self.n_sweeps += 1
        if self.n_sweeps % _ROUND == 0:
            flip_clusters(self.chains)
            self.bar.update(_ROUND)
        self._sweep()

    def _match(self, recent: Tensor, pivot: Tensor) -> Tensor:
        """``(segments, components, chains)``, 1 where a component is a segment of the pivot."""
        segments = torch.arange(recent.shape[1], device=pivot.device)
        overlap = ((segments[:, None] == pivot).float() @ recent.flatten(1)).unflatten(1, recent.shape[1:])
        costs = -overlap.permute(2, 1, 0).cpu().numpy()
        chosen = pivot.new_tensor([linear_sum_assignment(cost)[1].tolist() for cost in costs]).T
        return (segments[:, None, None] == chosen).double()

    def _traces(self, states: Tensor, counts: Tensor, sums: Tensor) -> dict[str, Tensor]:
        """From the chains' states and the segments' ``(chains, draws, segments)`` totals."""
        model = self.chains.model
        _, coupling, concentration = self.chains.unpack(states)
        weights = counts / counts.sum(-1, keepdim=True)
        traces = {
            # Given the labels a dimension depends on its segment's totals alone, so it need not be recorded.
            "dimensions": model.dimension.draw(counts * model.n_ratios, sums, self.chains.generator),
            "weights": weights,
            "n_occupied": (counts > 0).sum(-1),
        }
        if model.sample_zeta:
            traces["zeta"] = coupling.T.sigmoid()
        if isinstance(model.weights, StickBreaking):
            logs = traces["dimensions"].log()
            traces["log_dimension_mean"] = mean = (weights * logs).sum(-1)
            traces["log_dimension_variance"] = (weights * (logs - mean[..., None]).square()).sum(-1)
            if model.weights.hyperprior is not None:
                traces["concentration"] = concentration.T
        return traces
