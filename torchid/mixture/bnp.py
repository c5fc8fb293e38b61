"""BNP-Hidalgo: the Dirichlet-process mixture, which has no fixed number of components."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from torchid.dimension import TIE
from torchid.inputs import check_number
from torchid.mixture.bayesian import BayesianMixture, check_components
from torchid.mixture.data import Data
from torchid.mixture.mcmc.graph import segment_sums
from torchid.mixture.mcmc.sampler import MAX_COMPONENTS, Posterior, Sampler
from torchid.mixture.model import POTTS_Q, POTTS_ZETA, Model
from torchid.mixture.priors import StickBreaking
from torchid.mixture.selection.segments import Segments
from torchid.mixture.summaries import Binder

# The fewest groups that the chains start with, and the empty components after those.
_FIRST_GROUPS, _SPARE_STICKS = 3, 4
# The truncation binds if it leaves no component empty in more than this share of the draws.
_MOST_FULL_DRAWS = 0.01


@dataclass(eq=False, repr=False, kw_only=True)
class BNPHidalgo(BayesianMixture):
    """Hidalgo's published neighbour term with a Dirichlet process on the dimensions.

    That term rewards any clean cut of the neighbour graph, so its groups follow clusters as well as
    dimensions. ``partition_`` holds those groups, and ``labels_`` joins them into the segments that differ
    on held-out ratios. The segments' borders, dimensions and probabilities come from the size-neutral
    model, as in `Hidalgo`, because the published term pads small segments with their neighbours' points.

    Args:
        q: the neighbours of each point in the published term.
        zeta: its strength in ``[0.5, 1)``, or ``"sample"``.
        concentration: of the Dirichlet process, or ``"sample"`` under the Gamma ``concentration_prior``.
        concentration_prior: that prior's shape and rate.
        truncation: the number of sticks. By default it doubles until one stays empty.
        max_components: the most segments; the groups have no limit.

    Attributes:
        partition_: ``(rows,)`` groups that minimise Binder's loss within the segments, the largest first.
        group_dimensions_: ``(groups,)`` the likeliest dimension of each.
        group_dimension_pw_: ``(rows,)`` posterior medians under the Dirichlet process, before any joining.
        truncation_: the number of sticks used.

    See `BayesianMixture` and `MixtureEstimator` for the other settings and results.
    """

    q: int = 4
    zeta: float | str = 0.68
    concentration: float | str = "sample"
    concentration_prior: tuple[float, float] = (1.0, 10.0)
    truncation: int | None = None
    max_components: int = 10

    _least_q: ClassVar[int] = POTTS_Q

    _saved = "partition_ group_dimensions_ group_dimension_pw_ truncation_"

    def _neighbor_term(self) -> tuple[int, float | str, StickBreaking]:
        check_components(self.max_components, "max_components")
        if self.truncation is not None:
            check_components(self.truncation, "truncation")
        if self.concentration != "sample":
            return (
                self.q,
                self.zeta,
                StickBreaking(check_number(self.concentration, "concentration, unless it is 'sample',")),
            )
        if not isinstance(self.concentration_prior, tuple | list) or len(self.concentration_prior) != 2:
            raise ValueError(f"concentration_prior must be (shape, rate); got {self.concentration_prior!r}.")
        shape, rate = (check_number(value, "concentration_prior") for value in self.concentration_prior)
        return self.q, self.zeta, StickBreaking(shape / rate, (shape, rate))

    def _sample(self, sampler: Sampler, model: Model) -> list[Posterior]:
        search = Segments(sampler, self.min_difference)
        segments = search.sample(Model(model.n_ratios, POTTS_ZETA, model.dimension), self.max_components)
        self.scores_ = search.scores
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

    def _extras(self, data: Data, labels: Tensor) -> tuple[dict[str, Tensor], dict[str, Any]]:
        groups = self._posteriors[-1]
        partition = Binder(groups.draws.labellings.flatten(0, 1), labels).minimise()
        sizes, prior = partition.bincount(), groups.model.dimension
        dimensions = data.n_ratios * sizes / segment_sums(data.statistics, partition, len(sizes))
        return (
            {"partition": partition, "group_dimension_pw": self._quantiles(groups.draws)[1][:, 0]},
            {
                "group_dimensions": dimensions.clamp(max=min(prior.upper, 1 / TIE)),
                "truncation": groups.n_components,
            },
        )
