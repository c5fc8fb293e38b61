"""Error bars from disjoint halves of the inputs, whose neighbours come from the search of the whole."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchid.neighbors import Neighborhood, Neighbors, count_copies, find_neighborhood
from torchid.nn.profiles.reservoir import Sample, scramble

CONFIDENCE = 0.95
# With fewer inputs than this, their tokens are split one by one: halves of the inputs would be too uneven.
_FEWEST_INPUTS = 16
# The same input in another batch gives activations up to this many roundings of their norm apart.
_ROUNDINGS = 100


def split_sides(sample: Sample, n_splits: int) -> Tensor:
    """``(splits, rows)``: the half that each row falls in. It goes by the keys, which all layers share."""
    inputs, owners = sample.inputs.unique(return_inverse=True)
    keys = sample.keys
    if len(inputs) >= _FEWEST_INPUTS and bool(sample.positions.any()):
        # The tokens of one input are no independent draws.
        keys = torch.zeros_like(inputs).scatter_reduce_(0, owners, keys, "amin", include_self=False)[owners]
    return scramble(scramble(keys) + torch.arange(n_splits, device=keys.device)[:, None]) < 0


def search_width(k: int) -> int:
    """How many neighbours hold ``k`` of one's own half, for all but about one row in a million."""
    return 2 * k + math.ceil(7 * math.sqrt(k)) + 10


class SharedSearch:
    """``k`` neighbours among the distinct points, which serve several estimators and any halves.

    Rows that differ by rounding alone are always merged, and with ``merge_repeats`` as the estimators do it.
    """

    def __init__(self, points: Tensor, k: int, metric: str, merge_repeats: bool) -> None:
        self.kept, distinct = torch.arange(len(points), device=points.device), points
        while True:
            found = find_neighborhood(distinct, k, min_k=2, metric=metric, merge_repeats=merge_repeats)
            if found.kept is not None:
                self.kept, distinct = self.kept[found.kept], distinct[found.kept]
            if merge_repeats or not (copies := _later_copies(distinct, found)).any():
                break
            self.kept, distinct = self.kept[~copies], distinct[~copies]
        n_merged = len(points) - len(distinct)
        note = (
            f"Duplicates: {n_merged:,} of {len(points):,} rows equal another up to rounding, and count once."
        )
        self.notes = found.notes if merge_repeats or not n_merged else [note]
        self.lengths = found.distances
        self.neighbors = Neighbors(
            found.space.to_distances(self.lengths), found.indices, distinct, found.space
        )

    def ratios_in_halves(self, sides: Tensor, ranks: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """``(splits, 2, rows)`` log ratios of the distances at two ranks within a half, and which count."""
        sides = sides[:, self.kept]
        wanted = self.kept.new_tensor(ranks)
        columns, reached = map(
            torch.stack, zip(*(self._own_half(side, wanted) for side in sides), strict=True)
        )
        lengths = self.lengths.expand(len(sides), -1, -1).gather(2, columns)
        masks = torch.stack([sides, ~sides], 1) & reached[:, None]
        if int(masks.sum(-1).min()) < 3:
            raise ValueError("there are too few for this estimator.")
        return (lengths[..., 1] / lengths[..., 0]).log()[:, None].expand_as(masks), masks

    def halves(self, side: Tensor, k: int) -> Iterator[Neighbors | Tensor]:
        """Each half's ``k`` neighbours; or its points, to search anew, if those known don't reach so far."""
        whole, side = self.neighbors, side[self.kept]
        columns, reached = self._own_half(side, torch.arange(1, k + 1, device=side.device))
        distances, indices = whole.distances.gather(1, columns), whole.indices.gather(1, columns)
        for half in (side, ~side):
            known = Neighbors(
                distances[half], (half.cumsum(0) - 1)[indices[half]], whole.points[half], whole.space
            )
            yield known if reached[half].all() else known.points

    def _own_half(self, side: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
        """The columns that have these ranks within each row's own half, and whether it has the last."""
        counts = (side.take(self.neighbors.indices) == side[:, None]).cumsum(1, dtype=torch.int32)
        columns = torch.searchsorted(counts, ranks.to(counts).expand(len(counts), -1).contiguous())
        return columns.clamp_max(counts.shape[1] - 1), counts[:, -1] >= ranks[-1]


def _later_copies(points: Tensor, found: Neighborhood) -> Tensor:
    """The rows that an earlier one equals up to rounding. Among more copies than neighbours no gap shows."""
    lengths, space = found.distances, found.space
    norms = 1 if space.metric == "cosine" else space.norm(points)[:, None]
    copies = lengths <= _ROUNDINGS * torch.finfo(points.dtype).eps * norms
    copies |= torch.arange(lengths.shape[1], device=points.device) < count_copies(lengths)[:, None]
    return (copies & (found.indices < torch.arange(len(points), device=points.device)[:, None])).any(1)


def margin(log_halves: np.ndarray) -> float:
    """How far the log estimate on as many other inputs may lie from this one, from ``(splits, 2)`` halves'.

    Two disjoint halves are independent samples. Each has twice the variance of the whole, which is also the
    variance of the difference between two wholes.
    """
    from scipy.special import stdtrit

    spread = math.sqrt(np.mean(np.diff(log_halves) ** 2) / 2)
    return float(stdtrit(len(log_halves), (1 + CONFIDENCE) / 2)) * spread
