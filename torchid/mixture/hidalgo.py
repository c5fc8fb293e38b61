"""Hidalgo: a finite mixture whose neighbour term keeps nearby points in one segment."""

from dataclasses import KW_ONLY, dataclass

from torchid.inputs import ArrayLike, check_choice, check_number
from torchid.mixture.bayesian import BayesianMixture, check_components
from torchid.mixture.data import Data
from torchid.mixture.mcmc.sampler import Posterior, Sampler
from torchid.mixture.model import POTTS_Q, POTTS_ZETA, PUBLISHED_Q, PUBLISHED_ZETA, Model, bic
from torchid.mixture.priors import Dirichlet
from torchid.mixture.selection.evidence import Score
from torchid.mixture.selection.segments import sample_segments


@dataclass(eq=False, repr=False)
class Hidalgo(BayesianMixture):
    """Finds the regions of the data that differ in intrinsic dimension.

    The model is that of Allegra and others (2020), but the default differs from the paper's in four ways: it
    reads eight ratios per point instead of one, tempers their likelihood, has a Potts neighbour term that is
    neutral about the segments' sizes, and chooses their number on held-out evidence. The last example gives
    the paper's model to the letter.

    Parameters
    ----------
    n_components : int, "auto" or "bic", default="auto"
        The number of segments. ``"auto"`` finds those that differ on held-out evidence. ``"bic"`` fits every
        number and takes the lowest ``bic_``, which cuts up even a single manifold.
    neighbor_term : {"auto", "potts", "published"}, default="auto"
        ``"potts"`` rewards every edge within a segment. ``"published"`` is the normalised term with mixture
        weights, which favours equal sizes. ``"auto"`` is Potts, unless ``concentration``, ``zeta="sample"``
        or ``"bic"`` calls for the other.
    q : int, optional
        The neighbours of each point in that term; by default 6 for Potts and 3 for the published one.
    zeta : float or "sample", optional
        Its strength in ``[0.5, 1)``; by default 0.62 and 0.8.
    concentration : float, optional
        That of the Dirichlet prior on the published model's weights; by default 1.

    Attributes
    ----------
    bic_ : float
        The information criterion of the published likelihood at ``labels_``.

    Examples
    --------
    >>> import torchid
    >>> X, truth = torchid.datasets.gaussian_mixture(200, (1, 4), offset=3.0, random_state=0)
    >>> model = torchid.Hidalgo(random_state=0).fit(X)
    >>> model.dimensions_.round().tolist(), bool((model.labels_ == truth).all())
    ([1.0, 4.0], True)
    >>> paper = {"n_ratios": 1, "temper": False, "prior": "gamma", "prior_rate": 1.0}
    >>> torchid.Hidalgo(2, neighbor_term="published", random_state=0, **paper).fit(X).n_components_
    2
    """

    n_components: int | str = "auto"
    _: KW_ONLY
    neighbor_term: str = "auto"
    q: int | None = None
    zeta: float | str | None = None
    concentration: float | None = None

    _saved = "bic_"

    def _neighbor_term(self) -> tuple[int, float | str, Dirichlet | None]:
        check_choice(self.neighbor_term, "neighbor_term", ("auto", "potts", "published"))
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
            q, zeta = PUBLISHED_Q, PUBLISHED_ZETA
            weights = Dirichlet(check_number(concentration, "concentration"))
        return q if self.q is None else self.q, zeta if self.zeta is None else self.zeta, weights

    def _sample(self, sampler: Sampler, model: Model) -> list[Posterior]:
        settings = self.max_components, self.min_difference
        if self.n_components != "bic":
            posterior, self.scores_ = sample_segments(sampler, model, self.n_components, *settings)
            return [posterior]
        counts = range(1, min(self.max_components, len(sampler.data.statistics)) + 1)
        fits = {count: sample_segments(sampler, model, count, *settings)[0] for count in counts}
        self.scores_ = {count: Score(_bic(sampler.data, fit)) for count, fit in fits.items()}
        return [fits[min(fits, key=self.scores_.__getitem__)]]

    def _summarise(self, X: ArrayLike, data: Data) -> None:
        super()._summarise(X, data)
        self.bic_ = _bic(data, self._posteriors[0])


def _bic(data: Data, posterior: Posterior) -> float:
    labels = posterior.draws.visits.max(1).indices
    return bic(labels, data.statistics, data.neighbors, data.n_ratios, posterior.n_components, posterior.zeta)
