"""Hidalgo: a finite mixture whose neighbour term keeps nearby points in one segment."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from torchid.inputs import check_choice, check_number
from torchid.mixture.bayesian import BayesianMixture, check_components
from torchid.mixture.data import Data
from torchid.mixture.mcmc.sampler import Posterior, Sampler
from torchid.mixture.model import POTTS_Q, POTTS_ZETA, PUBLISHED_Q, PUBLISHED_ZETA, Model, bic
from torchid.mixture.priors import Dirichlet
from torchid.mixture.selection.segments import Segments


@dataclass(eq=False, repr=False)
class Hidalgo(BayesianMixture):
    """Finds the regions of the data that differ in intrinsic dimension (Allegra and others, 2020).

    Args:
        n_components: the number of segments. ``"auto"`` finds those that differ on held-out ratios.
            ``"bic"`` fits every number and takes the lowest ``bic_``, which cuts up even a single manifold.
        max_components: the most that ``"auto"`` and ``"bic"`` consider.
        neighbor_term: ``"potts"`` rewards every edge within a segment and is neutral about the segments'
            sizes. ``"published"`` is the normalised term with mixture weights, which favours equal sizes.
            ``"auto"`` is Potts, unless ``concentration``, ``zeta="sample"`` or ``"bic"`` calls for the other.
        q: the neighbours of each point in that term; by default 6 for Potts and 3 for the published one.
        zeta: its strength in ``[0.5, 1)``, by default 0.62 and 0.8; or ``"sample"``.
        concentration: of the Dirichlet prior on the published model's weights, by default 1.

    Attributes:
        bic_: the information criterion of the published likelihood at ``labels_``.

    See `BayesianMixture` and `MixtureEstimator` for the other settings and results.
    """

    n_components: int | str = "auto"
    _: KW_ONLY
    max_components: int = 10
    neighbor_term: str = "auto"
    q: int | None = None
    zeta: float | str | None = None
    concentration: float | None = None

    _saved = "bic_"

    def _neighbor_term(self) -> tuple[int, float | str, Dirichlet | None]:
        check_choice(self.neighbor_term, "neighbor_term", ("auto", "potts", "published"))
        check_components(self.max_components, "max_components")
        if self.n_components not in ("auto", "bic"):
            check_components(self.n_components, "n_components, unless it is 'auto' or 'bic',")
        needs_weights = self.concentration is not None or self.zeta == "sample" or self.n_components == "bic"
        if needs_weights and self.neighbor_term == "potts":
            raise ValueError(
                "A concentration, zeta='sample' and n_components='bic' belong to neighbor_term='published': "
                "the Potts term has no weights, and no likelihood of the graph."
            )
        q, zeta, weights = POTTS_Q, POTTS_ZETA, None
        if needs_weights or self.neighbor_term == "published":
            concentration = 1.0 if self.concentration is None else self.concentration
            q, zeta, weights = (
                PUBLISHED_Q,
                PUBLISHED_ZETA,
                Dirichlet(check_number(concentration, "concentration")),
            )
        return q if self.q is None else self.q, zeta if self.zeta is None else self.zeta, weights

    def _sample(self, sampler: Sampler, model: Model) -> list[Posterior]:
        n_points, segments = len(sampler.data.statistics), Segments(sampler, self.min_difference)

        def with_count(count: int) -> Posterior:
            if count > n_points:
                raise ValueError(f"n_components={count} exceeds the {n_points} distinct points.")
            return sampler.start(model, count, segments.find(count if sampler.informed else 1))

        if self.n_components == "bic":
            fits = {count: with_count(count) for count in range(1, min(self.max_components, n_points) + 1)}
            self.scores_ = {count: _bic(sampler.data, fit) for count, fit in fits.items()}
            return [fits[min(fits, key=self.scores_.__getitem__)]]
        chosen = self.n_components == "auto"
        posterior = (
            segments.sample(model, self.max_components) if chosen else with_count(int(self.n_components))
        )
        self.scores_ = segments.scores
        return [posterior]

    def _extras(self, data: Data, labels: Tensor) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return {}, {"bic": _bic(data, self._posteriors[0])}


def _bic(data: Data, posterior: Posterior) -> float:
    labels = posterior.draws.visits.max(1).indices
    return bic(labels, data.statistics, data.neighbors, data.n_ratios, posterior.n_components, posterior.zeta)
