"""The Pareto mixture without a neighbour term, by expectation-maximisation."""

import math
import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Self

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from torchid.cuda_graphs import CudaGraphStep
from torchid.dimension import TIE
from torchid.distributed import Group, gather_rows
from torchid.inputs import ArrayLike, check_count, check_number
from torchid.memory import check_memory
from torchid.mixture.base import MixtureEstimator
from torchid.mixture.mcmc.graph import segment_sums
from torchid.sampling import make_generator

# EM sees the statistics in bins of this relative width, so its cost does not grow with the data.
_BIN_WIDTH = 1 / 128
_STEPS_PER_CHECK = 5


def log_joint(parameters: Tensor, statistics: Tensor, n_ratios: int) -> Tensor:
    """``log p_k + m log d_k - d_k s_i`` as ``(..., components, points)``.

    ``parameters`` is ``(..., 2, components)``: the log weights and the log dimensions.
    """
    log_weights, log_dimensions = parameters[..., None].unbind(-3)
    return torch.addcmul(log_weights + n_ratios * log_dimensions, log_dimensions.exp(), statistics, value=-1)


def _bin(statistics: Tensor) -> tuple[Tensor, Tensor]:
    """The mean statistic in each bin, and its share of the points."""
    steps = (statistics.clamp(min=TIE**2).log() / _BIN_WIDTH).round()
    _, bins, sizes = steps.unique(return_inverse=True, return_counts=True)
    return segment_sums(statistics, bins, len(sizes)) / sizes, sizes.double() / len(statistics)


class EM:
    """Accelerated EM (SQUAREM) from several starts at once. No `step` lowers the likelihood.

    ``statistics`` and their ``shares`` are ``(values,)``, and no dimension exceeds ``upper``. The starts are
    ``(starts, components)`` log ratios of the dimensions to the pooled estimate.
    """

    def __init__(
        self, statistics: Tensor, shares: Tensor, n_ratios: int, upper: float, starts: Tensor
    ) -> None:
        self.statistics, self.shares, self.n_ratios = statistics, shares, n_ratios
        self.log_upper = math.log(upper)
        log_dimensions = starts + (n_ratios / (statistics * shares).sum()).log().clamp(max=self.log_upper)
        self.parameters = self._feasible(torch.stack([torch.zeros_like(log_dimensions), log_dimensions], 1))
        self.log_likelihood = torch.full_like(log_dimensions[:, 0], -math.inf)
        """``(starts,)`` per point, a plain EM step before the present parameters."""

    def _feasible(self, parameters: Tensor) -> Tensor:
        return torch.stack([parameters[:, 0].log_softmax(1), parameters[:, 1].clamp(max=self.log_upper)], 1)

    def _update(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """The next parameters, and the log likelihood of these."""
        joint = log_joint(parameters, self.statistics, self.n_ratios)
        evidence = joint.logsumexp(1, keepdim=True)
        owned = (joint - evidence).exp_().mul_(self.shares)
        weights, sums = (part.sum(2).clamp_(min=1e-300).log_() for part in (owned, owned * self.statistics))
        updated = torch.stack([weights, weights - sums + math.log(self.n_ratios)], 1)
        return self._feasible(updated), (evidence[:, 0] * self.shares).sum(1)

    def step(self) -> None:
        """Two EM steps, a leap along their path, and a third step from wherever is better."""
        first, _ = self._update(self.parameters)
        second, plain = self._update(first)
        change, bend = first - self.parameters, second - 2 * first + self.parameters
        length = (change.norm(dim=(1, 2), keepdim=True) / bend.norm(dim=(1, 2), keepdim=True)).clamp(1, 1e4)
        third, leapt = self._update(self._feasible(self.parameters + 2 * length * change + length**2 * bend))
        better = leapt >= plain
        self.parameters.copy_(third.where(better[:, None, None], second))
        self.log_likelihood.copy_(leapt.where(better, plain))


@dataclass(eq=False, repr=False)
class ParetoMixture(MixtureEstimator):
    """The maximum-likelihood mixture of Pareto laws, with no dimension above the number of features.

    Each point is judged by its own ratios alone, so the labels are poor unless the dimensions are far apart
    or the ratios many. `Hidalgo` adds the neighbours.

    Parameters
    ----------
    n_components : int or "bic", default=2
        Their number, or ``"bic"`` to take the lowest ``bic_``.
    max_components : int, default=5
        The most that ``"bic"`` considers.
    n_ratios : int, default=1
        The ratios per point, which reach to its neighbour of rank ``n_ratios + 1``.
    n_init : int, default=6
        The random starts, which run as one batch.
    tol : float, default=1e-7
        EM stops when five iterations add less than this to the log likelihood per point.
    max_iter : int, default=1000
        The most iterations.

    Attributes
    ----------
    dimension_pw_ : array of shape (rows,)
        The dimensions averaged by each row's probabilities.
    log_likelihood_ : float
        ``sum_i log sum_k p_k d_k^m exp(-d_k s_i)``.
    bic_ : float
        ``(2K - 1) log N - 2 log_likelihood_``.
    scores_ : dict of int to float
        ``bic_`` for each number of components that was fitted.
    n_iter_ : int
        The iterations made.

    Examples
    --------
    >>> import torchid
    >>> X, _ = torchid.datasets.gaussian_mixture(300, (1, 4), offset=5.0, random_state=0)
    >>> torchid.ParetoMixture(2, n_ratios=8, random_state=0).fit(X).dimensions_.round().tolist()
    [1.0, 4.0]
    """

    n_components: int | str = 2
    _: KW_ONLY
    max_components: int = 5
    n_ratios: int = 1
    n_init: int = 6
    tol: float = 1e-7
    max_iter: int = 1000

    _saved = "dimension_pw_ log_likelihood_ bic_ scores_ n_iter_"

    def fit(
        self, X: ArrayLike, y: None = None, *, groups: ArrayLike | None = None, process_group: Group = None
    ) -> Self:
        """Maximise the likelihood.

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
            Every rank gets the fit to the rows of all.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_ranks(process_group)
        counts = self._counts()
        data = self._read(X, self.n_ratios, 1, groups, process_group)
        statistics, n_points, device = data.statistics, len(data.statistics), data.statistics.device
        binned = _bin(statistics)
        n_bytes = 32 * counts[-1] * max(n_points, self.n_init * len(binned[0]))
        check_memory(n_bytes, f"{counts[-1]:,} components from {self.n_init:,} starts", device)
        generator, fits, evidence = make_generator(self.random_state, device), {}, {}
        for count in counts:
            starts = torch.randn(1, self.n_init, count, generator=generator, device=device).double()
            starts = gather_rows(starts, process_group)[0]
            fits[count] = self._maximise(EM(*binned, data.n_ratios, data.largest_dimension, starts))
            evidence[count] = float(log_joint(fits[count][0], statistics, data.n_ratios).logsumexp(0).sum())
        self.scores_ = {count: (2 * count - 1) * math.log(n_points) - 2 * evidence[count] for count in counts}
        best = min(counts, key=self.scores_.__getitem__)
        self.log_likelihood_, self.bic_ = evidence[best], self.scores_[best]
        parameters, self.n_iter_, self.converged_ = fits[best]
        probabilities = log_joint(parameters, statistics, data.n_ratios).softmax(0).T
        dimensions = parameters[1].exp().clamp(max=data.ambient)
        self._set_labels(X, data, probabilities)
        self._set_local_dimensions()
        self.dimensions_, self.weights_ = self._output(dimensions), self._output(parameters[0].exp())
        self.dimension_pw_ = self._per_row((probabilities * dimensions).sum(1).clamp(max=data.ambient))
        if not self.converged_:
            message = f"EM did not converge in max_iter={self.max_iter} iterations."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _counts(self) -> range:
        """Check the settings. Returns the numbers of components to fit."""
        check_count(self.n_init, "n_init")
        check_count(self.max_iter, "max_iter")
        check_number(self.tol, "tol")
        if self.n_components == "bic":
            return range(1, check_count(self.max_components, "max_components") + 1)
        count = check_count(self.n_components, "n_components, unless it is 'bic',")
        return range(count, count + 1)

    def _maximise(self, em: EM) -> tuple[Tensor, int, bool]:
        """The best start's parameters by rising dimension, the iterations, and whether they converged."""
        step, best, converged = CudaGraphStep(em.step, em.statistics.device), -math.inf, False
        n_iter = 0
        while n_iter < self.max_iter and not converged:
            step()
            n_iter += 1
            if n_iter % _STEPS_PER_CHECK == 0:
                before, best = best, float(em.log_likelihood.max())
                converged = best - before < self.tol
        parameters = em.parameters[em.log_likelihood.argmax()]
        return parameters[:, parameters[1].argsort(stable=True)], n_iter, converged

    def _log_prior(self, lengths: Tensor, indices: Tensor) -> tuple[Tensor, float]:
        return self._fitted("weights_").log(), 1.0
