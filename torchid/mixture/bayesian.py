"""What `Hidalgo` and `BNPHidalgo` share: the priors, the run, and the summaries of its posterior."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from torchid.distributed import Group
from torchid.inputs import ArrayLike, as_tensor, check_choice, check_count, check_number
from torchid.mixture.base import MixtureEstimator
from torchid.mixture.data import Data
from torchid.mixture.mcmc.diagnostics import effective_size, rhat
from torchid.mixture.mcmc.run import Draws
from torchid.mixture.mcmc.sampler import MAX_COMPONENTS, Posterior, Sampler, Schedule
from torchid.mixture.model import Model, design_effect
from torchid.mixture.priors import DimensionPrior, Dirichlet, StickBreaking
from torchid.mixture.saving import model_state, restore_run, run_state
from torchid.mixture.summaries import coclustering, point_quantiles
from torchid.sampling import make_generator


@dataclass(eq=False, repr=False, kw_only=True)
class BayesianMixture(MixtureEstimator):
    """A Pareto mixture with a neighbour term, sampled by Markov chains.

    Args:
        n_ratios: the ratios per point, which reach to its neighbour of rank ``n_ratios + 1``. By default
            8, or one for every 16 points if that is fewer.
        temper: raise their likelihood to a power near 0.6, because neighbouring points share distances
            and the intervals would otherwise be too narrow.
        prior: on each dimension: ``"gamma"``, ``"truncated"`` to ``(0, features)``, or ``"point_mass"``,
            which is that with the share ``point_mass`` at the number of features itself.
        prior_shape, prior_rate: of that Gamma law.
        min_difference: segments whose dimensions are closer than this count as one.
        init: ``"informed"`` starts from the segments found on held-out ratios, and ``"random"`` anywhere.
        n_chains: by default 4, and up to 16 on few points, where they cost nothing. A process group
            divides them among its ranks, with at least one on each.
        n_sweeps: the length of the run; by default it doubles until the chains agree, up to ``max_sweeps``.
        burn_in: sweeps to discard, by default half of ``n_sweeps``.
        thin: keep every ``thin``-th sweep.
        warm_start: a further `fit` on the same data runs the same chains on, without a burn-in.
        confidence: the posterior probability of the intervals.
        progress: show a progress bar; by default on a terminal, after two seconds.

    Attributes:
        dimensions_, intervals_: ``(segments,)`` posterior medians and ``(segments, 2)`` credible intervals.
        dimension_pw_, interval_pw_: the same for each row, ``(rows,)`` and ``(rows, 2)``.
        draws_: traces by name, ``(chains, draws, ...)`` as ArviZ takes them: "dimensions" and "weights" of
            the segments, "n_occupied" components, "zeta" and "concentration" if they are sampled, and
            for a Dirichlet process the "log_dimension_mean" and "log_dimension_variance" over the points.
        rhat_, ess_: split R-hat and effective sample size of each trace, by name.
        n_components_distribution_: the posterior probability of each number of occupied components.
        scores_: the scores, by number of segments, on which that number was chosen.
    """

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

    _saved = "intervals_ interval_pw_ draws_ rhat_ ess_ n_components_distribution_"

    def _neighbor_term(self) -> tuple[int, float | str, Dirichlet | StickBreaking | None]:
        """Check the subclass's settings. Returns q, zeta and the prior on the weights."""
        raise NotImplementedError

    def _sample(self, sampler: Sampler, model: Model) -> list[Posterior]:
        """The posterior of the segments, followed by that of ``model`` if it is another."""
        raise NotImplementedError

    def _extras(self, data: Data, labels: Tensor) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Further results, per point and not, given the ``(points,)`` labels."""
        raise NotImplementedError

    def fit(self, X: ArrayLike, y: None = None, *, process_group: Group = None) -> Self:
        """Segment ``(points, features)`` data, or a `torchid.Neighbors`.

        With a ``process_group``, ``X`` holds this rank's rows. The ranks share the neighbour graph, divide
        the chains among them, and each gets the pooled results, with those per row for its own rows.
        """
        self._check_ranks(process_group)
        schedule = Schedule(self.n_chains, self.n_sweeps, self.burn_in, self.thin, self.max_sweeps)
        q, zeta, weights = self._neighbor_term()
        self._check_settings(q, zeta)
        data = self._read(X, self.n_ratios, max(q, self._least_q), process_group)
        generator = make_generator(self.random_state, data.statistics.device)
        sampler = Sampler(data, schedule, self.init == "informed", generator, process_group, self.progress)
        model = self._model(data, q, zeta, weights)
        layout = [
            model_state(model),
            *(getattr(self, name, None) for name in ("n_components", "truncation", "n_chains")),
        ]
        with torch.autocast(data.statistics.device.type, enabled=False):
            if self.warm_start and hasattr(self, "_posteriors"):
                self._check_same(data, layout)
                self._posteriors: list[Posterior] = [sampler.resume(earlier) for earlier in self._posteriors]
            else:
                self._posteriors, self._layout = self._sample(sampler, model), layout
            self._summarise(X, data)
        if not self.converged_:
            warnings.warn(
                f"The chains of {type(self).__name__} still disagree after {self.n_iter_} sweeps: see "
                "rhat_ and ess_. Run on with warm_start=True, or allow fewer components.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"runs": list(map(run_state, self._posteriors)), "layout": self._layout}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        runs, layout = state.pop("runs"), state.pop("layout")
        mixture = super()._from_state(state)
        mixture._posteriors, mixture._layout = list(map(restore_run, runs)), layout
        return mixture

    def _check_settings(self, q: int, zeta: float | str) -> None:
        check_count(q, "q")
        check_choice(self.prior, "prior", ("gamma", "truncated", "point_mass"))
        check_choice(self.init, "init", ("informed", "random"))
        check_number(self.prior_shape, "prior_shape")
        check_number(self.prior_rate, "prior_rate")
        check_number(self.point_mass, "point_mass", 0, 1)
        check_number(self.confidence, "confidence", 0, 1)
        check_number(self.min_difference, "min_difference", allow_low=True)
        if zeta != "sample":
            check_number(zeta, "zeta, unless it is 'sample',", 0.5, 1, allow_low=True)

    def _model(
        self, data: Data, q: int, zeta: float | str, weights: Dirichlet | StickBreaking | None
    ) -> Model:
        upper = math.inf if self.prior == "gamma" else data.ambient
        if self.prior == "point_mass" and upper == math.inf:
            raise ValueError("prior='point_mass' needs the number of features, which distances do not tell.")
        mass = float(self.point_mass) if self.prior == "point_mass" else 0.0
        prior = DimensionPrior(float(self.prior_shape), float(self.prior_rate), upper, mass)
        n_ratios = data.n_ratios / design_effect(data.n_ratios) if self.temper else data.n_ratios
        if isinstance(zeta, str):
            return Model(n_ratios, 0.75, prior, weights, sample_zeta=True, q=q)
        return Model(n_ratios, float(zeta), prior, weights, q=q)

    def _check_same(self, data: Data, layout: list[Any]) -> None:
        old, new = self._data.statistics, data.statistics
        if old.shape != new.shape or old.device != new.device or not torch.allclose(old, new):
            raise ValueError("warm_start runs the same chains on, so it needs the same data and device.")
        if layout != self._layout:
            raise ValueError("warm_start runs the same chains on, so only their length may be changed.")

    def _quantiles(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """The median and the interval of the dimension: ``(segments, 3)``, and ``(points, 3)``."""
        dimensions, tail = draws.traces["dimensions"].flatten(0, 1), (1 - self.confidence) / 2
        levels, certain = (
            dimensions.new_tensor([0.5, tail, 1 - tail]),
            draws.visits.new_ones(dimensions.shape[1]).diag(),
        )
        return point_quantiles(certain, dimensions, levels), point_quantiles(
            draws.probabilities(), dimensions, levels
        )

    def _summarise(self, X: ArrayLike, data: Data) -> None:
        draws, last = self._posteriors[0].draws, self._posteriors[-1].draws
        quantiles, per_point = self._quantiles(draws)
        order = quantiles[:, 0].where(draws.used(), math.inf).argsort(stable=True)
        traces = last.traces | {name: draws.traces[name][..., order] for name in ("dimensions", "weights")}
        probabilities, length = draws.probabilities()[:, order], min(len(draws), len(last))
        occupied = traces["n_occupied"].flatten().bincount().tolist()
        more_per_point, more = self._extras(data, probabilities.max(1).indices)
        self._publish(
            X,
            data,
            probabilities,
            {"dimension_pw": per_point[:, 0], "interval_pw": per_point[:, 1:]} | more_per_point,
            dimensions=quantiles[order, 0],
            intervals=quantiles[order, 1:],
            weights=traces["weights"].mean((0, 1)),
            # Two runs may differ in length, and ArviZ takes traces of one.
            draws={
                name: trace[:, :: trace.shape[1] // length][:, -length:] for name, trace in traces.items()
            },
            rhat={name: rhat(trace) for name, trace in traces.items()},
            ess={name: effective_size(trace) for name, trace in traces.items()},
            n_components_distribution={n: count / sum(occupied) for n, count in enumerate(occupied) if count},
            converged=all(posterior.draws.converged() for posterior in self._posteriors),
            n_iter=max(posterior.n_sweeps for posterior in self._posteriors),
            **more,
        )

    def _log_prior(self, lengths: Tensor, indices: Tensor) -> tuple[Tensor, float]:
        data, posterior = self._data, self._posteriors[0]
        q = data.neighbors.shape[1]
        # An edge comes back from each neighbour that would count the new point among its own.
        edges = 1 + (lengths[:, :q] < data.radii[indices[:, :q]]).float()
        nearby = (self._probabilities[indices[:, :q]] * edges[..., None]).sum(1)
        coupling = math.log(posterior.zeta / (1 - posterior.zeta))
        log_prior = (coupling * nearby).masked_fill(
            ~posterior.draws.used().sort(descending=True).values, -math.inf
        )
        return log_prior, posterior.model.n_ratios / data.n_ratios

    def coclustering(self, rows: ArrayLike | None = None) -> Any:
        """``(rows, rows)`` posterior probabilities that two of the given input rows share a component.

        By default all rows are taken, which needs memory quadratic in their number.
        """
        n_rows, points = len(self._fitted("labels_")), self._data.inverse
        if rows is not None:
            chosen = as_tensor(rows, "rows").to(points.device)
            if chosen.dtype == torch.bool and chosen.shape == points.shape:
                chosen = chosen.nonzero()[:, 0]
            whole = not chosen.is_floating_point() and chosen.dtype != torch.bool
            if chosen.ndim != 1 or not whole or bool(((chosen < -n_rows) | (chosen >= n_rows)).any()):
                raise ValueError(
                    f"rows must be a list of row numbers below {n_rows}, or a mask of that length."
                )
            points = points[chosen.long()]
        return self._output(coclustering(self._posteriors[-1].draws.labellings.flatten(0, 1)[:, points]))


def check_components(value: Any, name: str) -> int:
    """Validate a number of components."""
    if check_count(value, name) > MAX_COMPONENTS:
        raise ValueError(f"{name} can be at most {MAX_COMPONENTS}; got {value}.")
    return int(value)
