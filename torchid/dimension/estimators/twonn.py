"""TWO-NN: the dimension from the ratio of each point's two nearest distances."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from sklearn.utils.validation import check_is_fitted

from torchid.dimension.base import NeighborEstimator
from torchid.dimension.intervals import (
    effective_count,
    gamma_interval,
    line_fit_variance,
    pareto_misfit,
    pareto_pvalue,
    pooled_design,
)
from torchid.dimension.ratios import line_fit, masked_sum, ordered_ratios, ratio_statistic
from torchid.dimension.ties import check_ties
from torchid.distributed import Group
from torchid.inputs import Output, as_tensor, check_choice, check_number
from torchid.neighbors import Neighborhood


class GoodnessOfFit(NamedTuple):
    """The share of ratios that would have to move to match the Pareto law, and the test's p-value."""

    distance: Any
    pvalue: Any


@dataclass(eq=False, repr=False)
class TwoNN(NeighborEstimator):
    """The dimension ``d`` for which ``mu = r_2 / r_1`` is Pareto(1, ``d``) (Facco et al., 2017).

    Parameters
    ----------
    method : {"fit", "mle", "bayes"}, default="fit"
        The slope of ``-log(1 - F(mu))`` on ``log mu``; ``(n - 1) / sum(log mu)``; or the posterior mean ``(a
        + n) / (b + sum(log mu))``.
    discard_fraction : float, optional
        The share of the largest ratios to set aside: by default 0.1 for ``"fit"`` and 0 otherwise. The
        likelihood treats them as censored, so that it stays unbiased.
    prior : tuple of float, default=(0.001, 0.001)
        The shape ``a`` and rate ``b`` of the Gamma prior. The default is nearly flat in ``log d``.
    confidence : float, default=0.95
        The level of the intervals.

    Attributes
    ----------
    interval_ : array of shape (..., 2)
        It covers sampling error, not the bias from curvature, edges or noise.
    log_ratios_ : array of shape (..., queries)
        The values of ``log mu``.
    valid_ : array of shape (..., queries)
        Which of them count.
    discard_fraction_ : float
        The share that was set aside.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.TwoNN().fit(X).dimension_))
    3
    """

    method: str = "fit"
    _: KW_ONLY
    discard_fraction: float | None = None
    prior: tuple[float, float] = (0.001, 0.001)
    confidence: float = 0.95

    log_ratios_: Any = field(init=False)
    valid_: Any = field(init=False)
    discard_fraction_: float = field(init=False)

    _saved = "interval_ log_ratios_ valid_ discard_fraction_"
    _shares_reads = True

    def _ranks(self) -> tuple[int, int]:
        check_choice(self.method, "method", ("fit", "mle", "bayes"))
        return 2, 2

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        discard = 0.1 * (self.method == "fit") if self.discard_fraction is None else self.discard_fraction
        discard = check_number(discard, "discard_fraction", 0, 1, allow_low=True)
        check_ties("TwoNN", neighborhood.distances, neighborhood)
        log_mu = ratio_statistic(neighborhood.distances)
        count = neighborhood.n_queries
        worth = effective_count(count, neighborhood.n_points, pooled_design(2))
        if self.method == "fit":
            dimension = centre = line_fit(log_mu, neighborhood.mask, discard, group)
            shape = worth / line_fit_variance(discard)
        else:
            if discard:
                x, _, kept = ordered_ratios(log_mu, neighborhood.mask, discard, group)
                summed = x.sum(-1) + (count - kept) * x.amax(-1)
            else:
                kept, summed = count, masked_sum(log_mu, neighborhood.mask, group)
            a, b = (check_number(p, "prior") for p in self.prior) if self.method == "bayes" else (0, 0)
            dimension = (kept + (a or -1)) / (summed + b)
            # The likelihood is tempered to the number of independent ratios that it is worth.
            shape = a + kept * worth / count
            centre = shape / (b + summed * worth / count)
        return {
            "dimension_": dimension,
            "interval_": gamma_interval(centre, shape, self.confidence),
            "log_ratios_": log_mu,
            "valid_": neighborhood.valid,
            "discard_fraction_": discard,
        }

    def goodness_of_fit(self, process_group: Group = None) -> GoodnessOfFit:
        """Test the ratios against one Pareto law, allowing for their correlation.

        A small p-value with a ``distance`` above a few percent means that the dimension differs between
        regions, or that the density varies between a point and its second neighbour.

        Parameters
        ----------
        process_group : torch.distributed.ProcessGroup, optional
            The group of the fit.

        Returns
        -------
        distance : array of shape (...)
            The share of the ratios that would have to move to match the law.
        pvalue : array of shape (...)
            The chance of so large a misfit under the law.
        """
        check_is_fitted(self)
        distance, pearson = pareto_misfit(as_tensor(self.log_ratios_), as_tensor(self.valid_), process_group)
        output = Output.like(self.log_ratios_)
        return GoodnessOfFit(output(distance), output(pareto_pvalue(pearson, as_tensor(self.dimension_))))

    def plot(self, ax: Any = None) -> Any:
        """Draw the ratios against the fitted line.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The Axes.
        """
        from torchid.plot.dimension import plot_line_fit

        return plot_line_fit(self, ax)
