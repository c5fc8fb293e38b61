"""Starting labels, from the ratio statistic averaged along the neighbour graph."""

import torch
from torch import Tensor

from torchid.mixture.mcmc.graph import smooth

_SCRAMBLED_SHARE = 0.3


def _smoothed(statistics: Tensor, neighbors: Tensor, steps: int) -> Tensor:
    return smooth(statistics.float()[:, None], neighbors, steps)[:, 0].clamp(min=1e-9).log().double()


def varied_starts(
    segments: Tensor,
    statistics: Tensor,
    neighbors: Tensor,
    n_components: int,
    chain_numbers: range,
    generator: torch.Generator,
) -> Tensor:
    """``(chains, points)`` labels that begin from ``segments`` and differ from chain to chain.

    Spare components go to the largest segments, which are cut at quantiles of the statistic, smoothed for
    longer in each chain. Then a share of the points takes the label of a random other point.
    """
    sizes = segments.bincount()
    pieces = torch.ones_like(sizes)
    for _ in range(n_components - len(sizes)):
        pieces[(sizes / pieces).argmax()] += 1
    starts = []
    for number in chain_numbers:
        labels = segments
        if n_components > len(sizes):
            order = _smoothed(statistics, neighbors, 4 * 2 ** (number % 4)).argsort(stable=True)
            ranks = (
                order[segments[order].argsort(stable=True)].argsort() - (sizes.cumsum(0) - sizes)[segments]
            )
            labels = (pieces.cumsum(0) - pieces)[segments] + ranks * pieces[segments] // sizes[segments]
        donors = torch.randperm(len(labels), generator=generator, device=labels.device)
        starts.append(labels.where(donors >= _SCRAMBLED_SHARE * len(labels), labels[donors.flip(0)]))
    return torch.stack(starts)
