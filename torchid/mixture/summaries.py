"""Summaries of the posterior that take memory linear in the number of points."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchid.memory import chunks, require

_BINDER_STARTS = 16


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
    require(4 * n_points**2, f"The co-clustering matrix of {n_points:,} points", labellings.device)
    together = torch.zeros(n_points, n_points, device=labellings.device)
    for label in labellings.unique():
        members = (labellings == label).float()
        together.addmm_(members.T, members)
    return together.div_(n_draws)


class Binder:
    """Binder's loss: the pairs on which a partition disagrees with the ``(draws, points)`` labellings."""

    def __init__(self, labellings: Tensor) -> None:
        self.labellings, self.width = labellings, int(labellings.max()) + 1
        offsets = self.width * torch.arange(len(labellings), dtype=torch.int32, device=labellings.device)
        self._cells = (labellings.T + offsets).contiguous()

    def _overlaps(self, partition: Tensor) -> Tensor:
        """``(draws * components, groups)`` points shared by each drawn component and each group."""
        cells = (self._cells * self.width).add_(partition[:, None].int()).flatten()
        return cells.bincount(minlength=len(self.labellings) * self.width**2).view(-1, self.width).double()

    def _loss(self, partition: Tensor, overlaps: Tensor) -> float:
        """Twice the expected loss, up to a constant."""
        return float(partition.bincount().square().sum() - 2 * overlaps.square().sum() / len(self.labellings))

    def minimise(self) -> Tensor:
        """A ``(points,)`` partition, largest group first, that no move of a point to another group improves.

        It starts from the best of several draws. All points that would gain move at once; if together they
        lose, only the half that gains most moves, and so on.
        """
        starts = self.labellings[:: max(1, len(self.labellings) // _BINDER_STARTS)].long()
        partition = min(starts, key=lambda start: self._loss(start, self._overlaps(start)))
        overlaps = self._overlaps(partition)
        while len(movers := self._movers(partition, overlaps)):
            while True:
                moved = partition.index_put((movers[:, 0],), movers[:, 1])
                new_overlaps = self._overlaps(moved)
                if len(movers) == 1 or self._loss(moved, new_overlaps) < self._loss(partition, overlaps):
                    break
                movers = movers[: len(movers) // 2]
            partition, overlaps = moved, new_overlaps
        return partition.bincount().argsort(descending=True, stable=True).argsort()[partition]

    def _movers(self, partition: Tensor, overlaps: Tensor) -> Tensor:
        """``(points that would gain, 2)``: each point and its best group, the largest gain first."""
        sizes, own = partition.bincount(minlength=self.width), partition[:, None]
        affinity = 2 * embedding_bag(self._cells, overlaps, mode="sum") - len(self.labellings) * sizes
        # A point's pair with itself is no part of the loss.
        current = affinity.gather(1, own)[:, 0] - len(self.labellings)
        best, target = affinity.masked_fill_(sizes == 0, -torch.inf).scatter_(1, own, -torch.inf).max(1)
        gains, points = (best - current).sort(descending=True, stable=True)
        points = points[gains > 0]
        return torch.stack([points, target[points]], 1)
