"""The course of a fit: from the data and a starting point to a posterior that can be run on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchid.distributed import Group, gather_objects, rank, world_size
from torchid.inputs import check_count
from torchid.memory import check_memory
from torchid.mixture.data import Data
from torchid.mixture.mcmc.graph import colour_graph, plain_graph
from torchid.mixture.mcmc.run import Runner, Samples
from torchid.mixture.mcmc.starts import varied_starts
from torchid.mixture.mcmc.sweep import Chains
from torchid.mixture.model import Model
from torchid.progress import progress_bar
from torchid.sampling import make_generator

MAX_COMPONENTS = 256
"""Labellings are kept as bytes."""
_FEWEST_DRAWS = 4
# An adaptive run first keeps draws worth this many label updates in a chain, within these limits.
_FIRST_UPDATES, _FIRST_DRAWS = 400_000, (100, 250)
# On very many points the posterior is so narrow that half as many show whether the chains agree.
_MOST_FIRST_UPDATES, _FEWEST_FIRST_DRAWS = 20_000_000, 50
# Below this many labels in all chains together, a sweep's time is the overhead of its calls.
_FREE_LABELS, _CHAINS = 4000, (4, 16)
# The memory of one label: for each component, and for the bonds of a cluster move.
_BYTES_PER_COMPONENT, _BYTES_OF_BONDS = 24, 250


@dataclass(frozen=True)
class Schedule:
    """How long to run. Without ``n_sweeps`` the length adapts, up to ``max_sweeps``."""

    n_chains: int | None
    n_sweeps: int | None
    burn_in: int | None
    thin: int
    max_sweeps: int

    def __post_init__(self) -> None:
        check_count(self.thin, "thin")
        check_count(self.max_sweeps, "max_sweeps")
        for name, least in (("n_chains", 1), ("n_sweeps", 1), ("burn_in", 0)):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name, least)
        name = "max_sweeps" if self.n_sweeps is None else "n_sweeps"
        length = self.n_sweeps or self.max_sweeps
        burn_in, n_draws = self.plan(1, None)
        if n_draws < _FEWEST_DRAWS:
            raise ValueError(
                f"{name}={length} with a burn-in of {burn_in} and thin={self.thin} leaves {max(n_draws, 0)} "
                f"draws in a chain; at least {_FEWEST_DRAWS} are needed."
            )

    def plan(self, n_points: int, earlier: Samples | None) -> tuple[int, int]:
        """The sweeps to discard, and the draws to keep next, after any ``earlier`` draws."""
        if self.n_sweeps is not None:
            limit, n_draws, burn_in = self.n_sweeps, self.n_sweeps, self.n_sweeps // 2
        else:
            limit = self.max_sweeps
            n_draws = min(max(_FIRST_UPDATES // n_points, _FIRST_DRAWS[0]), _FIRST_DRAWS[1])
            n_draws = min(n_draws, max(_MOST_FIRST_UPDATES // n_points, _FEWEST_FIRST_DRAWS))
            burn_in = min(n_draws, limit) // 2
            n_draws = n_draws if earlier is None else max(n_draws, 2 * len(earlier))
        burn_in = 0 if earlier is not None else burn_in if self.burn_in is None else self.burn_in
        return burn_in, min(n_draws, (limit - burn_in) // self.thin)


@dataclass(frozen=True, eq=False)
class Posterior:
    """The draws of all ranks, and where this rank's chains stopped.

    ``labels`` is ``(chains, points)`` uint8 and ``state`` is the chains' `Chains.state`. The draws were
    matched to the ``(points,)`` labels ``pivot``, and ``seed`` is that of the next run.
    """

    model: Model
    n_components: int
    draws: Samples
    n_sweeps: int
    labels: Tensor
    state: Tensor
    pivot: Tensor
    seed: int
    field: Tensor | None
    """The ``(points, components)`` term that the search for segments adds to the labels' log prior."""

    @property
    def zeta(self) -> float:
        """Its fixed value, or its posterior mean."""
        return float(self.draws.traces["zeta"].mean()) if self.model.sample_zeta else self.model.zeta


@dataclass(frozen=True, eq=False)
class Sampler:
    """Samples models of one data set."""

    data: Data
    schedule: Schedule
    informed: bool
    generator: torch.Generator
    group: Group
    progress: bool | None

    def start(
        self,
        model: Model,
        n_components: int,
        segments: Tensor,
        n_used: int | None = None,
        field: Tensor | None = None,
    ) -> Posterior:
        """Run new chains that use the first ``n_used`` components, by default all.

        They start from variations of the ``(points,)`` ``segments`` if the sampler is ``informed``.
        """
        data, n_ranks = self.data, world_size(self.group)
        n_chains = self.schedule.n_chains or min(max(_FREE_LABELS // len(segments), _CHAINS[0]), _CHAINS[1])
        numbers = range(rank(self.group), max(n_chains, n_ranks), n_ranks)
        n_bytes = len(segments) * len(numbers) * (_BYTES_PER_COMPONENT * n_components + _BYTES_OF_BONDS)
        what = f"{len(numbers):,} chains of {n_components} components on {len(segments):,} points"
        check_memory(n_bytes, what, segments.device)
        generator, n_used = self._generator(_shared_seed(self.generator, self.group)), n_used or n_components
        if self.informed:
            labels = varied_starts(segments, data.statistics, data.neighbors, n_used, numbers, generator)
        else:
            shape = (len(numbers), len(segments))
            labels = torch.randint(n_used, shape, generator=generator, device=segments.device)
        return self._run(self._chains(model, n_components, labels, generator, field), segments, None, field)

    def resume(self, earlier: Posterior) -> Posterior:
        """Run the same chains on. A fixed length adds to the draws, and an adaptive one replaces them."""
        generator = self._generator(earlier.seed)
        chains = self._chains(
            earlier.model, earlier.n_components, earlier.labels.long(), generator, earlier.field
        )
        chains.state.copy_(earlier.state)
        # The weights must be drawn given the restored concentration.
        chains.set_labels(chains.labels())
        return self._run(chains, earlier.pivot, earlier, earlier.field)

    def _generator(self, seed: int) -> torch.Generator:
        return make_generator(seed + rank(self.group), self.data.statistics.device)

    def _chains(
        self,
        model: Model,
        n_components: int,
        labels: Tensor,
        generator: torch.Generator,
        field: Tensor | None,
    ) -> Chains:
        data = self.data
        neighbors = data.neighbors[:, : model.q]
        places = data.places(self.group)
        graph = colour_graph(neighbors, generator, places) if n_components > 1 else plain_graph(neighbors)
        statistics = data.statistics * (model.n_ratios / data.n_ratios)
        return Chains(model, graph, statistics, labels, [n_components] * len(labels), generator, field)

    def _run(
        self, chains: Chains, pivot: Tensor, earlier: Posterior | None, field: Tensor | None
    ) -> Posterior:
        schedule = self.schedule
        burn_in, n_draws = schedule.plan(len(pivot), None if earlier is None else earlier.draws)
        # The tries of the truncated gamma draws take some 64 numbers for each one recorded.
        n_bytes = 64 * n_draws * chains.state.nbytes
        check_memory(n_bytes, f"{n_draws:,} draws", pivot.device)
        with progress_bar(schedule.n_sweeps, "Sweeps", self.progress) as bar:
            run = Runner(chains, pivot, self.group, bar)
            run.burn(burn_in)
            if schedule.n_sweeps is None:
                draws = run.adapt(n_draws, schedule.thin, schedule.max_sweeps)
            elif earlier is None:
                run.repivot()
                draws = run.keep(n_draws, schedule.thin)
            else:
                draws = earlier.draws.then(run.keep(n_draws, schedule.thin))
        n_sweeps = run.n_sweeps + (0 if earlier is None else earlier.n_sweeps)
        end = run.labels().byte(), chains.state, run.pivot, _shared_seed(chains.generator, self.group)
        return Posterior(chains.model, len(chains.counts), draws, n_sweeps, *end, field)


def _shared_seed(generator: torch.Generator, group: Group) -> int:
    """A new seed, the first rank's on all."""
    seed = torch.randint(2**60, (), generator=generator, device=generator.device)
    return gather_objects(int(seed), group)[0]
