"""A part of the sample: its dimension, its border, and the ways to cut it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from torchid.dimension.ratios import spacings
from torchid.mixture.model import POTTS_Q
from torchid.mixture.selection.angles import FEWEST_POINTS, SetDimension, set_dimension
from torchid.mixture.selection.cuts import propose_cuts
from torchid.mixture.selection.evidence import NULL_WEIGHTS, Contrast
from torchid.neighbors import Cloud, Space, take_points

# Proposals that differ on less than this share of the smaller side are one cut.
_SAME_CUT = 0.05
# Where all of a point's distances tie it would read an infinite dimension, not this multiple of the mean.
_LARGEST_READING = 100


@dataclass(frozen=True, eq=False)
class Region:
    """Some of a sample's points, measured as if the others were not there.

    Attributes
    ----------
    sample : Tensor of shape (points, features)
        Distinct points in random order, or the distances among them.
    groups : Tensor of shape (points,), optional
        Points of one group are never each other's neighbours.
    k : int
        The rank of the last neighbour in the ratios.
    rows : Tensor
        Those of the sample that the region holds, in rising order.
    present : Tensor of shape (points,)
        False for the points that are left out of the sample altogether.
    edges : Tensor of shape (points, q), optional
        The neighbours in the whole sample; None in the region that is all of it.
    """

    sample: Tensor
    space: Space
    groups: Tensor | None
    k: int
    generator: torch.Generator
    rows: Tensor
    present: Tensor
    edges: Tensor | None = None

    @classmethod
    def whole(
        cls, sample: Tensor, space: Space, groups: Tensor | None, k: int, generator: torch.Generator
    ) -> Self:
        """All of the sample."""
        rows = torch.arange(len(sample), device=generator.device)
        return cls(sample, space, groups, k, generator, rows, rows >= 0)

    def __len__(self) -> int:
        return len(self.rows)

    def part(self, rows: Tensor) -> Self:
        """Other rows of the same sample."""
        return replace(self, rows=rows, edges=self.graph[1] if self.edges is None else self.edges)

    def without(self, absent: Tensor) -> Self:
        """What it would be if the points in this mask of its rows had not been sampled."""
        return replace(
            self.part(self.rows[~absent]), present=self.present.index_fill(0, self.rows[absent], False)
        )

    def _cloud(self) -> Cloud:
        points = take_points(self.sample, self.rows, self.space)[None]
        labels = None if self.groups is None else self.groups[self.rows][None]
        return Cloud(points, self.space, None, self.rows.device, labels=labels)

    @cached_property
    def dimension(self) -> SetDimension | None:
        """None if it has too few points."""
        return set_dimension(self._cloud(), self.generator)

    @cached_property
    def graph(self) -> tuple[Tensor, Tensor]:
        """The ratio statistics without their largest term, which may be a jump, and the neighbours."""
        lengths, neighbors = (part[0] for part in self._cloud().neighbors(min(self.k, len(self) - 1)))
        # Neighbours may run out within a region, in a user's neighbour graph or in a single group.
        known, own = lengths.isfinite(), torch.arange(len(self), device=lengths.device)[:, None]
        steps = spacings(lengths.double()).where(known[:, 1:], 0)
        statistics = (steps.sum(1) - steps.amax(1)) / (known.sum(1) - 2).clamp(min=1)
        typical = float(statistics.mean()) + math.ulp(1)
        statistics = statistics.where(known.sum(1) > 2, typical).clamp(min=typical / _LARGEST_READING)
        return statistics, neighbors.where(known, own)[:, :POTTS_Q].contiguous()

    @cached_property
    def crossing(self) -> tuple[float, float]:
        """The edges that leave it and those that enter it, as shares of its own."""
        assert self.edges is not None
        inside = torch.zeros_like(self.present).index_fill_(0, self.rows, True)
        counted = self.present[:, None] & self.present[self.edges]
        tails, heads = inside[:, None] & counted, inside[self.edges] & counted
        own = max(int(tails.sum()), 1)
        return int((tails & ~heads).sum()) / own, int((heads & ~tails).sum()) / own

    @property
    def border(self) -> float:
        """The rarer `crossing`: a manifold inside a sparser one is pointed at, but points back at nothing."""
        return min(self.crossing)

    def contrast(self, higher: Self) -> Contrast | None:
        """With a region that should be of higher dimension; None if either can't be measured."""
        if self.dimension is None or higher.dimension is None:
            return None
        return Contrast(
            self.dimension, higher.dimension, min(self, higher, key=len).border, higher.crossing[0]
        )

    def best_cut(self) -> tuple[Contrast, Self, Self] | None:
        """The proposal with the clearest contrast, and its lower and higher side."""
        if len(self) < 2 * FEWEST_POINTS:
            return None
        statistics, proposals = self.graph[0], propose_cuts(*self.graph).unbind(1)
        cuts = [(higher, self.part(self.rows[~higher]), self.part(self.rows[higher])) for higher in proposals]
        best: tuple[Contrast, Self, Self] | None = None
        tried: list[Tensor] = []
        for higher, low, high in sorted(cuts, key=lambda cut: min(cut[1:], key=len).border):
            smaller = min(low, high, key=len)
            if len(smaller) < FEWEST_POINTS or any(
                (higher != x).sum() <= _SAME_CUT * len(smaller) for x in tried
            ):
                continue
            # The ratios that chose a cut overstate its contrast. If even they can't win, it is not measured.
            hoped = float((statistics[~higher].mean() / statistics[higher].mean()).log())
            if best and hoped < best[0].standardised() * NULL_WEIGHTS["a long border"] * smaller.border:
                continue
            tried.append(higher)
            if (contrast := low.contrast(high)) and (
                not best or contrast.standardised() > best[0].standardised()
            ):
                best = contrast, low, high
        return best
