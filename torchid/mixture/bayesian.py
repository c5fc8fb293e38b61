"""What `Hidalgo` and `BNPHidalgo` share: the priors, the run, and the summaries of its posterior."""

import math
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from torchid.dimension import pooled_design
from torchid.distributed import Group
from torchid.inputs import ArrayLike, as_tensor, check_choice, check_count, check_number
from torchid.mixture import notes
from torchid.mixture.base import MixtureEstimator
from torchid.mixture.data import Data
from torchid.mixture.mcmc.diagnostics import effective_size, rhat
from torchid.mixture.mcmc.run import Samples
from torchid.mixture.mcmc.sampler import MAX_COMPONENTS, Posterior, Sampler, Schedule
from torchid.mixture.model import Model, segment_outflow
from torchid.mixture.priors import DimensionPrior, WeightPrior
from torchid.mixture.saving import model_state, restore_run, run_state
from torchid.mixture.selection.evidence import Score
from torchid.mixture.summaries import coclustering, point_quantiles
from torchid.sampling import make_generator


@dataclass(eq=False, repr=False, kw_only=True)
class BayesianMixture(MixtureEstimator):
    """A Pareto mixture with a neighbour term, sampled by Markov chains.

    Parameters
    ----------
    max_components : int, default=10
        The most segments that a choice of their number considers.
    n_ratios : int, optional
        The ratios per point, which reach to its neighbour of rank ``n_ratios + 1``. By default 8, or one for
        every 16 points if that is fewer.
    temper : bool, default=True
        Raise their likelihood to a power near 0.6, because neighbouring points share distances and the
        intervals would otherwise be too narrow.
    prior : {"truncated", "gamma", "point_mass"}, default="truncated"
        On each dimension: a Gamma law truncated to ``(0, features)``, the whole law, or the truncated one
        with the share ``point_mass`` at the number of features itself.
    prior_shape : float, default=1.0
        The shape of that Gamma law.
    prior_rate : float, default=0.05
        Its rate.
    point_mass : float, default=0.5
        See ``prior``.
    min_difference : float, default=0.5
        Segments whose dimensions are closer than this count as one.
    init : {"informed", "random"}, default="informed"
        Start the chains from the segments that the search found, or anywhere.
    n_chains : int, optional
        By default 4, and up to 16 on few points, where they cost nothing. A process group divides them among
        its ranks, with at least one on each.
    n_sweeps : int, optional
        The length of the run. By default it doubles until the chains agree.
    burn_in : int, optional
        The sweeps to discard; by default half of ``n_sweeps``.
    thin : int, default=1
        Keep every ``thin``-th sweep.
    max_sweeps : int, default=4000
        The longest run without ``n_sweeps``.
    warm_start : bool, default=False
        A further `fit` on the same data runs the same chains on, without a burn-in.
    confidence : float, default=0.95
        The posterior probability of the intervals.
    progress : bool, optional
        Show a progress bar; by default on a terminal, after two seconds.

    Attributes
    ----------
    intervals_ : array of shape (segments, 2)
        Credible intervals around ``dimensions_``, which are posterior medians.
    dimension_pw_ : array of shape (rows,)
        The posterior median of the dimension of each row's segment.
    interval_pw_ : array of shape (rows, 2)
        Its credible interval.
    draws_ : dict of arrays of shape (chains, draws, ...)
        Traces as ArviZ takes them: "dimensions" and "weights" of the segments, "n_occupied" components, and
        "zeta" and "concentration" if they are sampled.
    rhat_ : dict of arrays
        The rank-normalised split R-hat of each trace.
    ess_ : dict of arrays
        The bulk effective sample size of each trace.
    n_iter_ : int
        The sweeps of each chain.
    converged_ : bool
        Whether the chains agree on each segment's share and dimension, and on a sampled zeta: each trace has
        an R-hat below 1.05 and an effective size of 100, or the means of its half chains deviate by less than
        0.02 in a share, 0.01 in zeta, and 0.01 in a log dimension times the root of its share. If not, `fit`
        warns. It says nothing of the number of segments.
    n_components_distribution_ : dict of int to float
        With ``n_components="auto"``, the probability of each number of segments, calibrated on simulated
        data. Otherwise the posterior probability of each number of occupied components.
    scores_ : dict of int to float
        For the numbers of segments that won and lost, the log odds against one, or with ``"bic"`` that
        criterion. Each value prints its ``reason``: the evidence for the last of so many segments.
    estimates_ : array of shape (segments,)
        `torchid.estimate` on each segment alone. Where ``dimensions_`` disagrees, a note says why.
    """

    max_components: int = 10
    n_ratios: int | None = None
    temper: bool = True
    prior: str = "truncated"
    prior_shape: float = 1.0
    prior_rate: float = 0.05
    point_mass: float = 0.5
    min_difference: float = 0.5
    init: str = "informed"
    n_chains: int | None = None
    n_sweeps: int | None = None
    burn_in: int | None = None
    thin: int = 1
    max_sweeps: int = 4000
    warm_start: bool = False
    confidence: float = 0.95
    progress: bool | None = None

    _least_q: ClassVar[int] = 1

    if TYPE_CHECKING:
        n_components: int | str = "auto"
        scores_: dict[int, Score] = field(init=False)

    _saved = "intervals_ dimension_pw_ interval_pw_ draws_ rhat_ ess_ n_iter_ n_components_distribution_"
    _saved += " scores_ estimates_"

    def _neighbor_term(self) -> tuple[int, float | str, WeightPrior]:
        """Check the subclass's settings. Returns q, zeta and the prior on the weights."""
        raise NotImplementedError

    def _sample(self, sampler: Sampler, model: Model) -> list[Posterior]:
        """The posterior of the segments, followed by that of ``model`` if it is another."""
        raise NotImplementedError

    def fit(
        self, X: ArrayLike, y: None = None, *, groups: ArrayLike | None = None, process_group: Group = None
    ) -> Self:
        """Find the segments.

        Parameters
        ----------
        X : array-like of shape (rows, features), or Neighbors
            The data; in a process group, this rank's rows.
        y : None
            Ignored.
        groups : array-like of shape (rows,), optional
            A label for each row, such as its subject or clip. Rows of one group are never each other's
            neighbours.
        process_group : ProcessGroup, optional
            The ranks share the neighbour graph and divide the chains among them. Each gets the pooled
            results, with those per row for its own rows.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_ranks(process_group)
        schedule = Schedule(self.n_chains, self.n_sweeps, self.burn_in, self.thin, self.max_sweeps)
        q, zeta, weights = self._neighbor_term()
        self._check_settings(q, zeta)
        data = self._read(X, self.n_ratios, max(q, self._least_q), groups, process_group)
        generator = make_generator(self.random_state, data.statistics.device)
        sampler = Sampler(data, schedule, self.init == "informed", generator, process_group, self.progress)
        model = self._model(data, q, zeta, weights)
        sizes = (getattr(self, name, None) for name in ("n_components", "truncation", "n_chains"))
        layout = [model_state(model), *sizes]
        with torch.autocast(data.statistics.device.type, enabled=False):
            if self.warm_start and hasattr(self, "_posteriors"):
                self._check_same(data, layout)
                self._posteriors: list[Posterior] = [sampler.resume(earlier) for earlier in self._posteriors]
            else:
                self._posteriors, self._layout = self._sample(sampler, model), layout
            self._summarise(X, data)
            self._explain(process_group)
        for posterior, names in zip(self._posteriors, ("rhat_ and ess_", "group_rhat_"), strict=False):
            if not posterior.draws.converged():
                message = (
                    f"The chains of {type(self).__name__} still disagree after {posterior.n_sweeps} sweeps: "
                )
                message += f"see {names}. Run on with warm_start=True, or allow fewer components."
                warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _explain(self, group: Group) -> None:
        """Set the local dimensions and `torchid.estimate` beside the segments', and note how they differ."""
        data, labels, dimensions = self._data, self._probabilities.max(1).indices, self._fitted("dimensions_")
        estimates = notes.segment_estimates(data, labels, len(dimensions), group)
        self.estimates_ = self._output(estimates)
        if self.n_components == "auto":
            self.notes_ += notes.doubt(self.scores_, self.n_components_distribution_)
        self.notes_ += notes.gradual_variation(*self._set_local_dimensions(), labels, dimensions)
        self.notes_ += notes.disagreements(
            dimensions, estimates, labels.bincount(minlength=len(dimensions)), data.reach
        )

    def _state(self) -> dict[str, Any]:
        return super()._state() | {
            "runs": list(map(run_state, self._posteriors)),
            "layout": self._layout,
            "reasons": {count: score.reason for count, score in self.scores_.items()},
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        runs, layout = state.pop("runs"), state.pop("layout")
        reasons = state.pop("reasons", {})
        state["scores_"] = {count: Score(x, reasons.get(count, "")) for count, x in state["scores_"].items()}
        mixture = super()._from_state(state)
        mixture._posteriors, mixture._layout = list(map(restore_run, runs)), layout
        if "estimates_" not in state:
            mixture.estimates_ = mixture._output(mixture._fitted("dimensions_") * math.nan)
        return mixture

    def _check_settings(self, q: int, zeta: float | str) -> None:
        check_count(q, "q")
        check_components(self.max_components, "max_components")
        check_choice(self.prior, "prior", ("gamma", "truncated", "point_mass"))
        check_choice(self.init, "init", ("informed", "random"))
        check_number(self.prior_shape, "prior_shape")
        check_number(self.prior_rate, "prior_rate")
        check_number(self.point_mass, "point_mass", 0, 1)
        check_number(self.confidence, "confidence", 0, 1)
        check_number(self.min_difference, "min_difference", allow_low=True)
        if zeta != "sample":
            check_number(zeta, "zeta, unless it is 'sample',", 0.5, 1, allow_low=True)

    def _model(self, data: Data, q: int, zeta: float | str, weights: WeightPrior) -> Model:
        upper = math.inf if self.prior == "gamma" else data.ambient
        if self.prior == "point_mass" and upper == math.inf:
            raise ValueError("prior='point_mass' needs the number of features, which distances do not tell.")
        mass = float(self.point_mass) if self.prior == "point_mass" else 0.0
        prior = DimensionPrior(float(self.prior_shape), float(self.prior_rate), upper, mass)
        n_ratios = data.n_ratios / pooled_design(data.n_ratios + 1) if self.temper else data.n_ratios
        if isinstance(zeta, str):
            return Model(n_ratios, 0.75, prior, weights, sample_zeta=True, q=q)
        return Model(n_ratios, float(zeta), prior, weights, q=q)

    def _check_same(self, data: Data, layout: list[Any]) -> None:
        old, new = self._data.statistics, data.statistics
        if old.shape != new.shape or old.device != new.device or not torch.allclose(old, new):
            raise ValueError("warm_start runs the same chains on, so it needs the same data and device.")
        if layout != self._layout:
            raise ValueError("warm_start runs the same chains on, so only their length may be changed.")

    def _quantiles(self, draws: Samples) -> tuple[Tensor, Tensor]:
        """The median and the interval of the dimension: ``(segments, 3)``, and ``(points, 3)``."""
        dimensions = draws.traces["dimensions"].flatten(0, 1)
        count, tail = dimensions.shape[1], (1 - self.confidence) / 2
        weights = torch.cat([draws.visits.new_ones(count).diag(), draws.probabilities()])
        quantiles = point_quantiles(weights, dimensions, dimensions.new_tensor([0.5, tail, 1 - tail]))
        return quantiles[:count], quantiles[count:]

    def _summarise(self, X: ArrayLike, data: Data) -> None:
        posterior = self._posteriors[0]
        draws, (quantiles, per_point) = posterior.draws, self._quantiles(posterior.draws)
        order = quantiles[:, 0].where(draws.used(), math.inf).argsort(stable=True)
        traces = draws.traces | {name: draws.traces[name][..., order] for name in ("dimensions", "weights")}
        self._set_labels(X, data, draws.probabilities()[:, order])
        self.dimension_pw_, self.interval_pw_ = map(self._per_row, (per_point[:, 0], per_point[:, 1:]))
        self.dimensions_, self.intervals_ = map(self._output, (quantiles[order, 0], quantiles[order, 1:]))
        self.weights_ = self._output(traces["weights"].mean((0, 1)))
        self.draws_, self.rhat_, self.ess_ = self._diagnosed(traces)
        self.converged_, self.n_iter_ = draws.converged(), posterior.n_sweeps
        self.n_components_distribution_ = draws.occupancy()
        if self.n_components == "auto":
            shares = softmax(list(self.scores_.values())).tolist()
            self.n_components_distribution_ = dict(zip(self.scores_, shares, strict=True))

    def _diagnosed(self, traces: dict[str, Tensor]) -> list[dict[str, Any]]:
        """The traces, their R-hat and their effective sizes."""
        measured = ({name: measure(x) for name, x in traces.items()} for measure in (rhat, effective_size))
        return [self._output(values) for values in (traces, *measured)]

    def _log_prior(self, lengths: Tensor, indices: Tensor) -> tuple[Tensor, float]:
        data, posterior = self._data, self._posteriors[0]
        q = data.neighbors.shape[1]
        # An edge comes back from each neighbour that would count the new point among its own.
        edges = 1 + (lengths[:, :q] < data.radii[indices[:, :q]]).float()
        nearby = (self._probabilities[indices[:, :q]] * edges[..., None]).sum(1)
        if posterior.field is not None:
            arriving = (lengths < data.radii[indices]).sum(1, keepdim=True)
            outflow = segment_outflow(self._probabilities.max(1).indices, data.neighbors)
            nearby[:, : len(outflow)] += outflow * (q - arriving)
        log_prior = math.log(posterior.zeta / (1 - posterior.zeta)) * nearby
        log_prior[:, int(posterior.draws.used().sum()) :] = -math.inf
        return log_prior, posterior.model.n_ratios / data.n_ratios

    def coclustering(self, rows: ArrayLike | None = None) -> Any:
        """The posterior probability that two of the fitted rows share a component.

        Parameters
        ----------
        rows : array-like of int or bool, optional
            Row numbers, or a mask. By default all rows, which needs memory quadratic in their number.

        Returns
        -------
        array of shape (rows, rows)
            The share of the draws that put each two together.
        """
        n_rows, points = len(self._fitted("labels_")), self._data.inverse
        if rows is not None:
            chosen = as_tensor(rows, "rows").to(points.device)
            if chosen.dtype == torch.bool and chosen.shape == points.shape:
                chosen = chosen.nonzero()[:, 0]
            whole = not chosen.is_floating_point() and chosen.dtype != torch.bool
            if chosen.ndim != 1 or not whole or bool(((chosen < -n_rows) | (chosen >= n_rows)).any()):
                raise ValueError(f"rows must be row numbers below {n_rows}, or a mask of that length.")
            points = points[chosen.long()]
        return self._output(coclustering(self._posteriors[-1].draws.labellings.flatten(0, 1)[:, points]))


def check_components(value: Any, name: str) -> int:
    """Validate a number of components."""
    if check_count(value, name) > MAX_COMPONENTS:
        raise ValueError(f"{name} can be at most {MAX_COMPONENTS}; got {value}.")
    return int(value)
