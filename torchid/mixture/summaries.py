"""Summaries of the posterior that take memory linear in the number of points."""

import math
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchid.memory import check_memory, chunks

_BINDER_STARTS = 16
_NEGLIGIBLE_PAIRS = 1e-4


def point_quantiles(probabilities: Tensor, draws: Tensor, levels: Tensor) -> Tensor:
    """``(points, levels)`` quantiles of each point's dimension.

    That is the mixture of the segments' ``(draws, segments)`` dimensions, weighted by the point's
    ``(points, segments)`` probabilities. Its quantiles are found by bisection over all the draws.
    """
    values = draws.flatten().sort().values
    ordered = draws.T.contiguous().sort().values
    below = torch.searchsorted(ordered, values.expand(len(ordered), -1).contiguous(), right=True)
    cdf = (below.T / len(draws)).to(probabilities.dtype).contiguous()
    parts = []
    for rows in chunks(len(probabilities), 16 * len(levels) * (len(ordered) + 2), draws.device):
        weights = probabilities[rows, None]
        index = torch.zeros(len(weights), len(levels), dtype=torch.int64, device=draws.device)
        for bit in reversed(range(len(values).bit_length())):
            probe = (index + (2**bit - 1)).clamp_(max=len(values) - 1)
            mass = cdf.index_select(0, probe.flatten()).view(*probe.shape, -1).mul_(weights).sum(-1)
            # The slack makes a level that a step of the distribution meets exactly count as reached.
            index.add_(mass < levels - 1e-6, alpha=2**bit)
        parts.append(values[index.clamp_(max=len(values) - 1)])
    return torch.cat(parts)


def coclustering(labellings: Tensor) -> Tensor:
    """``(points, points)`` shares of the ``(draws, points)`` labellings that put two points together."""
    n_draws, n_points = labellings.shape
    check_memory(4 * n_points**2, f"The co-clustering matrix of {n_points:,} points", labellings.device)
    together = torch.zeros(n_points, n_points, dtype=torch.float32, device=labellings.device)
    for label in labellings.unique():
        members = (labellings == label).float()
        together.addmm_(members.T, members)
    return together.div_(n_draws)


class Binder:
    """Binder's loss: the pairs on which a partition disagrees with the ``(draws, points)`` labellings.

    Only partitions are considered whose groups each lie within one of the ``(points,)`` ``segments``.
    """

    def __init__(self, labellings: Tensor, segments: Tensor) -> None:
        self.labellings, self.segments = labellings, segments
        self.n_labels, self.n_segments = int(labellings.max()) + 1, int(segments.max()) + 1
        offsets = self.n_labels * torch.arange(len(labellings), dtype=torch.int32, device=labellings.device)
        self._cells = (labellings.T + offsets).contiguous()

    def minimise(self) -> Tensor:
        """A ``(points,)`` partition, largest group first, that moving points between groups hardly improves.

        It starts from the best of several draws. All points that would gain move at once, or the half that
        gains most if that is better, and so on. On many points it ends once a round gains next to nothing.
        """
        starts = self.labellings[:: max(1, len(self.labellings) // _BINDER_STARTS)]
        loss, partition, overlaps = min(map(self._judge, map(self._confine, starts)), key=itemgetter(0))
        negligible = _NEGLIGIBLE_PAIRS * len(self.labellings) * len(partition) ** 2
        gain = math.inf
        while gain > negligible and len(movers := self._movers(partition, overlaps)):
            best = loss, partition, overlaps
            while len(movers):
                trial = self._judge(partition.index_put((movers[:, 0],), movers[:, 1]))
                if best[0] < loss and trial[0] >= best[0]:
                    break
                best, movers = min(best, trial, key=itemgetter(0)), movers[: len(movers) // 2]
            gain, (loss, partition, overlaps) = loss - best[0], best
        return partition.bincount().argsort(descending=True, stable=True).argsort()[partition]

    def _confine(self, labelling: Tensor) -> Tensor:
        """The draw, with points whose component lies mostly elsewhere moved to their segment's largest."""
        cells = labelling.long() * self.n_segments + self.segments
        table = cells.bincount(minlength=self.n_labels * self.n_segments).view(self.n_labels, -1)
        at_home = table.argmax(1)[labelling.long()] == self.segments
        largest = table.argmax(0)[self.segments] * self.n_segments + self.segments
        return cells.where(at_home, largest).unique(return_inverse=True)[1]

    def _judge(self, partition: Tensor) -> tuple[int, Tensor, Tensor]:
        """The loss up to constants, the partition, and its ``(draws * components, groups)`` overlaps."""
        sizes, n_draws = partition.bincount(), len(self.labellings)
        cells = (self._cells * len(sizes)).add_(partition[:, None].int()).flatten()
        overlaps = cells.bincount(minlength=n_draws * self.n_labels * len(sizes)).view(-1, len(sizes))
        return n_draws * int(sizes.square().sum()) - 2 * int(overlaps.square().sum()), partition, overlaps

    def _movers(self, partition: Tensor, overlaps: Tensor) -> Tensor:
        """``(points that would gain, 2)``: each point and its best group, the largest gain first."""
        sizes, own, n_draws = partition.bincount(), partition[:, None], len(self.labellings)
        affinity = 2 * embedding_bag(self._cells, overlaps.double(), mode="sum") - n_draws * sizes
        # A point's pair with itself is no part of the loss.
        current = affinity.gather(1, own)[:, 0] - n_draws
        homes = torch.full_like(sizes, -1).scatter_(0, partition, self.segments)
        affinity.masked_fill_(homes != self.segments[:, None], -torch.inf)
        best, target = affinity.scatter_(1, own, -torch.inf).max(1)
        gains, points = (best - current).sort(descending=True, stable=True)
        points = points[gains > 0]
        return torch.stack([points, target[points]], 1)
