"""BNP-Hidalgo: the Dirichlet-process mixture, which has no fixed number of components."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from torchid.inputs import check_number
from torchid.mixture.bayesian import BayesianMixture, check_components
from torchid.mixture.data import Data
from torchid.mixture.graph import segment_sums
from torchid.mixture.model import PUBLISHED_Q, Model
from torchid.mixture.priors import StickBreaking
from torchid.mixture.sampler import MAX_COMPONENTS, Posterior, Sampler
from torchid.mixture.summaries import Binder

# Components that the chains start with beyond the segments, and empty ones after those.
_SPARE_GROUPS, _SPARE_STICKS = 3, 6
# The truncation binds if it leaves no component empty in more than this share of the draws.
_MOST_FULL_DRAWS = 0.01


@dataclass(eq=False, repr=False, kw_only=True)
class BNPHidalgo(BayesianMixture):
    """Hidalgo's published neighbour term with a Dirichlet process on the dimensions.

    That term rewards any clean cut of the neighbour graph, so its groups follow clusters as well as
    dimensions. ``partition_`` holds those groups, and ``labels_`` joins the ones that lie in the same
    segment on held-out ratios. The dimensions and probabilities are those of the joined segments.

    Args:
        q: the neighbours of each point in the neighbour term.
        zeta: its strength in ``[0.5, 1)``, or ``"sample"``.
        concentration: of the Dirichlet process, or ``"sample"`` under the Gamma ``concentration_prior``.
        concentration_prior: that prior's shape and rate.
        truncation: the number of sticks. By default it doubles until one stays empty.

    Attributes:
        partition_: ``(rows,)`` groups that minimise Binder's loss, the largest first.
        group_dimensions_: ``(groups,)`` the likeliest dimension of each.
        truncation_: the number of sticks used.

    See `BayesianMixture` and `MixtureEstimator` for the other settings and results.
    """

    q: int = PUBLISHED_Q
    zeta: float | str = 0.75
    concentration: float | str = "sample"
    concentration_prior: tuple[float, float] = (1.0, 1.0)
    truncation: int | None = None

    _merges: ClassVar[bool] = True

    def _neighbor_term(self) -> tuple[int, float | str, StickBreaking]:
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

    def _sample(self, sampler: Sampler, model: Model) -> Posterior:
        segments = self._segments(sampler, min(self.truncation or MAX_COMPONENTS, 32))
        n_groups = int(segments.max()) + 1 + _SPARE_GROUPS
        width = self.truncation or n_groups + _SPARE_STICKS
        while True:
            posterior = sampler.start(model, width, segments, min(n_groups, width))
            full = float((posterior.draws.traces["n_occupied"] == width).double().mean())
            if full <= _MOST_FULL_DRAWS:
                return posterior
            if self.truncation or width == MAX_COMPONENTS:
                warnings.warn(
                    f"The truncation of {width} is too small: {full:.0%} of the draws use every component.",
                    ConvergenceWarning,
                    stacklevel=3,
                )
                return posterior
            n_groups, width = width, min(2 * width, MAX_COMPONENTS)

    def _extras(self, data: Data, order: Tensor) -> tuple[dict[str, Tensor], dict[str, Any]]:
        posterior = self._posterior
        partition = Binder(posterior.draws.labellings.flatten(0, 1)).minimise()
        sizes = partition.bincount()
        visits = [
            segment_sums(column.double(), partition, len(sizes)) for column in posterior.draws.visits.T[order]
        ]
        dimensions = data.n_ratios * sizes / segment_sums(data.statistics, partition, len(sizes))
        return (
            {"partition": partition, "labels": torch.stack(visits).argmax(0)[partition]},
            {
                "group_dimensions": dimensions.clamp(max=min(posterior.model.dimension.upper, 1e9)),
                "truncation": posterior.n_components,
            },
        )
