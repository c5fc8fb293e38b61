"""From the segments of a sample to a posterior on all the points, whose segments still differ."""

import torch
from torch import Tensor

from torchid.distributed import gather_objects, gather_rows
from torchid.mixture.mcmc.run import Samples
from torchid.mixture.mcmc.sampler import Posterior, Sampler
from torchid.mixture.model import Model
from torchid.mixture.selection.held_out import HeldOut
from torchid.numerics import median

SAMPLE_SIZE = 10_000


class Segments:
    """The search for segments, on a random sample if the points are many. The first rank's findings count."""

    def __init__(self, sampler: Sampler, min_difference: float) -> None:
        self.sampler, data = sampler, sampler.data
        self.rows, points = data.sample(SAMPLE_SIZE, sampler.generator, sampler.group)
        self.search = HeldOut(points, data.space, data.ambient, min_difference, sampler.generator)
        self.scores: dict[int, float] = {}

    def find(self, most: int) -> Tensor:
        """``(points,)`` labels of at most ``most`` segments that differ on held-out ratios."""
        data, group = self.sampler.data, self.sampler.group
        labels = gather_rows(self.search.labels(most)[None], group)[0]
        self.scores = gather_objects(self.search.scores, group)[0]
        if not labels.any():
            return labels.new_zeros(len(data.statistics))
        return labels[data.nearest_in_sample(self.rows, self.search.points, group)]

    def sample(self, model: Model, count: int | str, most: int) -> Posterior:
        """The posterior of ``count`` components; if ``"auto"``, of those that still differ in it."""
        if not isinstance(count, str):
            if count > (n_points := len(self.sampler.data.statistics)):
                raise ValueError(f"n_components={count} exceeds the {n_points} distinct points.")
            return self.sampler.start(model, int(count), self.find(count if self.sampler.informed else 1))
        labels = self.find(most)
        while True:
            posterior = self.sampler.start(model, int(labels.max()) + 1, labels)
            labels, lower = self._first_alike(posterior.draws)
            if (lower := gather_objects(lower, self.sampler.group)[0]) is None:
                return posterior
            labels = (labels - (labels > lower).long()).unique(return_inverse=True)[1]

    def _first_alike(self, draws: Samples) -> tuple[Tensor, int | None]:
        """Labels by rising dimension, and the first segment that does not differ from the next."""
        dimensions, order = median(draws.traces["dimensions"].flatten(0, 1), 0)[0].sort()
        labels = order.argsort()[draws.visits.max(1).indices]
        close = torch.nonzero(dimensions.diff() < self.search.min_difference)
        return labels, int(close[0]) if len(close) else self.search.first_alike(labels[self.rows], len(order))
