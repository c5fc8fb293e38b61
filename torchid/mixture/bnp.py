"""BNP-Hidalgo: the Dirichlet-process mixture, which has no fixed number of components."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from sklearn.exceptions import ConvergenceWarning

from torchid.dimension import TIE
from torchid.inputs import ArrayLike, check_number
from torchid.mixture.bayesian import BayesianMixture, check_components
from torchid.mixture.data import Data
from torchid.mixture.mcmc.graph import segment_sums
from torchid.mixture.mcmc.sampler import MAX_COMPONENTS, Posterior, Sampler
from torchid.mixture.model import POTTS_Q, POTTS_ZETA, Model
from torchid.mixture.priors import StickBreaking
from torchid.mixture.selection.segments import sample_segments
from torchid.mixture.summaries import Binder

# The fewest groups that the chains start with, and the empty components after those.
_FIRST_GROUPS, _SPARE_STICKS = 3, 4
# The truncation binds if it leaves no component empty in more than this share of the draws.
_MOST_FULL_DRAWS = 0.01


@dataclass(eq=False, repr=False, kw_only=True)
class BNPHidalgo(BayesianMixture):
    """Hidalgo's published neighbour term with a Dirichlet process on the dimensions.

    A fit makes two runs. That term rewards any clean cut of the neighbour graph, so the *groups* of the
    process follow clusters as well as dimensions; ``partition_``, ``truncation_``, `coclustering` and the
    attributes with "group" in their names describe that run. All others describe the *segments*, which are
    found and sampled as in `Hidalgo`, and in which the groups lie.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        The number of segments, as in `Hidalgo`. The groups have no limit.
    q : int, default=4
        The neighbours of each point in the published term.
    zeta : float or "sample", default=0.68
        Its strength in ``[0.5, 1)``.
    concentration : float or "sample", default="sample"
        That of the Dirichlet process.
    concentration_prior : (float, float), default=(1.0, 10.0)
        The shape and rate of the Gamma prior under which it is sampled.
    truncation : int, optional
        The number of sticks. By default it doubles until one stays empty.

    Attributes
    ----------
    partition_ : array of shape (rows,)
        The groups that minimise Binder's loss within the segments, the largest first.
    group_dimensions_ : array of shape (groups,)
        The likeliest dimension of each.
    group_dimension_pw_ : array of shape (rows,)
        Posterior medians under the Dirichlet process, before any joining.
    truncation_ : int
        The number of sticks used.
    n_groups_distribution_ : dict of int to float
        The posterior probability of each number of occupied components of the process.
    group_draws_ : dict of arrays of shape (chains, draws)
        Its traces: "n_occupied", the "log_dimension_mean" and "log_dimension_variance" over the points, and
        "zeta" and "concentration" if they are sampled.
    group_rhat_ : dict of float
        Their R-hat.
    group_ess_ : dict of float
        Their effective sizes.
    group_converged_ : bool
        Whether its chains agree on zeta and on that mean and variance. If not, `fit` warns.
    group_n_iter_ : int
        The sweeps of each of its chains.

    Examples
    --------
    >>> import torchid
    >>> X, _ = torchid.datasets.gaussian_mixture(100, (1, 4), offset=3.0, random_state=0)
    >>> model = torchid.BNPHidalgo(random_state=0).fit(X)
    >>> model.n_components_, len(model.group_dimensions_) >= 2
    (2, True)
    """

    n_components: int | str = "auto"
    q: int = 4
    zeta: float | str = 0.68
    concentration: float | str = "sample"
    concentration_prior: tuple[float, float] = (1.0, 10.0)
    truncation: int | None = None

    _least_q: ClassVar[int] = POTTS_Q

    _saved = "partition_ group_dimensions_ group_dimension_pw_ truncation_ n_groups_distribution_"
    _saved += " group_draws_ group_rhat_ group_ess_ group_converged_ group_n_iter_"

    def _neighbor_term(self) -> tuple[int, float | str, StickBreaking]:
        if self.n_components != "auto":
            check_components(self.n_components, "n_components, unless it is 'auto',")
        if self.truncation is not None:
            check_components(self.truncation, "truncation")
        if self.concentration != "sample":
            concentration = check_number(self.concentration, "concentration, unless it is 'sample',")
            return self.q, self.zeta, StickBreaking(concentration)
        if not isinstance(self.concentration_prior, tuple | list) or len(self.concentration_prior) != 2:
            raise ValueError(f"concentration_prior must be (shape, rate); got {self.concentration_prior!r}.")
        shape, rate = (check_number(value, "concentration_prior") for value in self.concentration_prior)
        return self.q, self.zeta, StickBreaking(shape / rate, (shape, rate))

    def _sample(self, sampler: Sampler, model: Model) -> list[Posterior]:
        potts = Model(model.n_ratios, POTTS_ZETA, model.dimension)
        settings = self.n_components, self.max_components, self.min_difference
        segments, self.scores_ = sample_segments(sampler, potts, *settings)
        n_groups = max(segments.n_components, _FIRST_GROUPS)
        width = self.truncation or n_groups + _SPARE_STICKS
        labels = segments.draws.visits.max(1).indices.clamp(max=width - 1)
        while True:
            groups = sampler.start(model, width, labels, min(n_groups, width))
            full = float((groups.draws.traces["n_occupied"] == width).double().mean())
            if full <= _MOST_FULL_DRAWS or self.truncation or width == MAX_COMPONENTS:
                break
            width = min(2 * width, MAX_COMPONENTS)
        if full > _MOST_FULL_DRAWS:
            message = f"The truncation of {width} is too small: {full:.0%} of the draws use every component."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return [segments, groups]

    def _summarise(self, X: ArrayLike, data: Data) -> None:
        super()._summarise(X, data)
        groups, labels = self._posteriors[-1], self._probabilities.max(1).indices
        partition = Binder(groups.draws.labellings.flatten(0, 1), labels).minimise()
        sizes, upper = partition.bincount(), min(groups.model.dimension.upper, 1 / TIE)
        dimensions = data.n_ratios * sizes / segment_sums(data.statistics, partition, len(sizes))
        self.partition_, self.truncation_ = self._per_row(partition), groups.n_components
        self.group_dimensions_ = self._output(dimensions.clamp(max=upper))
        self.group_dimension_pw_ = self._per_row(self._quantiles(groups.draws)[1][:, 0])
        self._describe_process()

    def _describe_process(self) -> None:
        groups = self._posteriors[-1]
        # The process has no lasting components whose traces would mean anything.
        traces = {name: trace for name, trace in groups.draws.traces.items() if trace.ndim == 2}
        self.group_draws_, self.group_rhat_, self.group_ess_ = self._diagnosed(traces)
        self.group_converged_, self.group_n_iter_ = groups.draws.converged(), groups.n_sweeps
        self.n_groups_distribution_ = groups.draws.occupancy()

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        mixture = super()._from_state(state)
        if "group_draws_" not in state:
            mixture._describe_process()
        return mixture
