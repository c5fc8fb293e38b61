"""The exact sweep: every label once, a colour at a time, then the parameters. Chains are a batch axis."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, logsigmoid

from torchid.mixture.mcmc.graph import ColouredGraph, SymmetricSum
from torchid.mixture.model import Model, SizeTerm


class Chains:
    """The state of several Markov chains on one graph, which `sweep` advances in place.

    ``statistics`` is ``(points,)`` and ``labels`` ``(chains, points)``, both in the points' original order;
    the attributes follow the graph's. ``n_components`` holds one count for each chain, and ``field``
    a ``(points, components)`` term of each label's log prior.
    """

    def __init__(
        self,
        model: Model,
        graph: ColouredGraph,
        statistics: Tensor,
        labels: Tensor,
        n_components: list[int],
        generator: torch.Generator,
        field: Tensor | None = None,
    ) -> None:
        self.model, self.graph, self.generator = model, graph, generator
        (n_chains, n_points), width, device = labels.shape, max(n_components), labels.device
        self.statistics = statistics[graph.order].float()
        self.members = self.statistics.new_zeros(n_points, width, n_chains)
        """``(points, components, chains)`` one-hot labels, whose neighbour sums count the labels nearby."""
        self.state = torch.zeros(2 * width + 2, n_chains, dtype=torch.float64, device=device)
        """All that a draw records, in one tensor: see `unpack`."""
        (self.counts, self.sums), self.coupling, self.concentration = self.unpack(self.state)
        self.coupling.fill_(model.coupling)
        self.concentration.fill_(model.weights.concentration if model.weights else 0)
        self.dimensions = torch.ones_like(self.counts)
        unused = torch.arange(width, device=device)[:, None] >= torch.tensor(n_components, device=device)
        self.log_weights = torch.zeros_like(self.counts).masked_fill_(unused, -math.inf)
        self.size_term = SizeTerm(n_points, graph.neighbors.shape[1], device) if model.weights else None
        self.field = None if field is None else field[graph.order].T.float().contiguous()

        self._scratch = torch.empty_like(self.members)
        largest = max((colour.rows.stop - colour.rows.start for colour in graph.colours), default=0)
        self._steps = self.statistics.new_zeros(width + 1, n_chains, largest)
        self._steps[-1] = 1
        self.set_labels(labels[:, graph.order])

    @staticmethod
    def unpack(state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of ``(..., 2, components, chains)`` counts and sums, the coupling and the concentration."""
        return state[..., :-2, :].unflatten(-2, (2, -1)), state[..., -2, :], state[..., -1, :]

    def labels(self) -> Tensor:
        """``(chains, points)``, in the graph's order."""
        index = torch.arange(len(self.counts), device=self.members.device, dtype=self.members.dtype)
        weighted = self._scratch.view(*self.counts.shape, -1).copy_(self.members.permute(1, 2, 0))
        return weighted.mul_(index[:, None, None]).sum(0).long()

    def set_labels(self, labels: Tensor) -> None:
        """Take ``(chains, points)`` labels in the graph's order, and draw the parameters given them."""
        self.members.zero_().scatter_(1, labels.T[:, None], 1.0)
        self._draw_parameters()

    def agreements(self) -> Tensor:
        """``(chains,)`` edges whose ends share a label."""
        nearby = embedding_bag(self.graph.neighbors, self.members.flatten(1), mode="sum")
        return nearby.view_as(self.members).mul_(self.members).sum(0).double().sum(0)

    def sweep(self) -> None:
        """Update everything once, with fixed shapes and without reading from the device."""
        if len(self.counts) > 1:
            self._draw_labels()
            self._draw_parameters()
        if self.model.sample_zeta:
            self._draw_coupling()

    def _draw_parameters(self) -> None:
        # A matrix product would be quicker on the CPU, but would round the statistics under TF32.
        self.counts.copy_(self.members.sum(0))
        self.sums.copy_(torch.mul(self.members, self.statistics[:, None, None], out=self._scratch).sum(0))
        model, generator = self.model, self.generator
        self.dimensions.copy_(model.dimension.draw(self.counts * model.n_ratios, self.sums, generator))
        if model.weights is not None:
            log_weights, concentration = model.weights.draw(self.counts, self.concentration, generator)
            self.log_weights.copy_(log_weights)
            self.concentration.copy_(concentration)

    def _draw_labels(self) -> None:
        offset = torch.add(self.log_weights, self.dimensions.log(), alpha=self.model.n_ratios).float()
        field, rates = self._scratch.view(*offset.shape, -1), self.dimensions.float()
        torch.addcmul(offset[..., None], rates[..., None], self.statistics, value=-1, out=field)
        if self.field is not None:
            field += self.field[:, None]
        uniform = torch.empty_like(field[0]).uniform_(generator=self.generator)
        if self.size_term is not None:
            self._draw_with_sizes(field, uniform, self.size_term)
            return
        for colour in self.graph.colours:
            logits = field[..., colour.rows].add(self._nearby(colour), alpha=self.model.coupling)
            self._choose(logits.softmax(0), uniform[:, colour.rows], self.members[colour.rows])

    def _draw_with_sizes(self, field: Tensor, uniform: Tensor, size_term: SizeTerm) -> None:
        """Propose each colour with ``F`` replaced by its slope ``h``, and accept it with probability

        ``exp(sum_k [F(n'_k) - F(n_k) + h'_k c_k - h_k c'_k]) / prod_i E_proposal exp(h' - h)``,

        where ``c`` and ``c'`` count the labels within the colour before and after.
        """
        coupling, rewards = self.coupling.float()[:, None], size_term.rewards(self.coupling)
        thresholds = self._log_uniform(len(self.graph.colours), len(rewards))
        state = torch.stack([self.counts, *size_term.with_slope(self.counts, rewards)])
        for colour, threshold in zip(self.graph.colours, thresholds, strict=True):
            counts, value, slope = state
            logits = field[..., colour.rows].addcmul(self._nearby(colour), coupling)
            probabilities = logits.add_(slope.float()[..., None]).softmax(0)
            members = self.members[colour.rows]
            proposal = torch.empty_like(members)
            self._choose(probabilities, uniform[:, colour.rows], proposal)
            before, after = members.sum(0), proposal.sum(0)
            new_counts = (counts + after - before).clamp_(0, len(self.members))
            new_value, new_slope = size_term.with_slope(new_counts, rewards)
            tilt = probabilities.mul_((new_slope - slope).exp_().float()[..., None]).sum(0).log_().sum(1)
            gain = (new_value - value).addcmul_(new_slope, before).addcmul_(slope, after, value=-1).sum(0)
            accept = gain.sub_(tilt) > threshold
            state = torch.where(accept, torch.stack([new_counts, new_value, new_slope]), state)
            # Blending whole rows is much faster on the CPU than selecting along the short chain axis.
            members.flatten(1).lerp_(proposal.flatten(1), accept.expand_as(counts).flatten().float())

    def _log_uniform(self, *shape: int) -> Tensor:
        """Thresholds for Metropolis steps."""
        return self.state.new_empty(shape).uniform_(generator=self.generator).log_()

    def _nearby(self, colour: SymmetricSum) -> Tensor:
        """``(components, chains, rows)`` counts of the labels across each row's edges."""
        return colour(self.members.flatten(1)).T.unflatten(0, self.counts.shape)

    def _choose(self, probabilities: Tensor, uniform: Tensor, out: Tensor) -> None:
        """Draw ``(rows, components, chains)`` one-hot labels from ``(components, chains, rows)`` shares.

        A label is the step at which their running sum passes ``uniform``.
        """
        steps = self._steps[..., : uniform.shape[1]]
        torch.gt(probabilities[:-1].cumsum(0), uniform, out=steps[1:-1])
        torch.sub(steps[1:], steps[:-1], out=out.permute(1, 2, 0))

    def _draw_coupling(self) -> None:
        """A Metropolis step on ``J`` under a uniform prior on zeta in (1/2, 1)."""
        assert self.size_term is not None
        # Heavy tails cross to a distant mode quickly, and still make steps of the posterior's width.
        scale = 5 / math.sqrt(self.graph.neighbors.numel())
        step = torch.empty_like(self.coupling).cauchy_(sigma=scale, generator=self.generator)
        proposal, gain = self.coupling + step, step * self.agreements()
        for sign, coupling in ((1, proposal), (-1, self.coupling)):
            sizes = self.size_term(self.counts, self.size_term.rewards(coupling)).sum(0)
            gain += sign * (sizes + logsigmoid(coupling) + logsigmoid(-coupling))
        accept = (gain > self._log_uniform(len(gain))) & (proposal > 0)
        self.coupling.copy_(torch.where(accept, proposal, self.coupling))
