"""The back end for small clouds on the CPU: one plain product, without rounding."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from torchid.memory import budget, chunks, empty_on_host
from torchid.neighbors.backends.proposal import Proposal, Proposer
from torchid.neighbors.select import smallest, smallest_coarsely
from torchid.numerics import full_float32

_CENTRE_SAMPLE = 16
# From this many features a product costs more than storing it twice, and bands of so many rows are quick.
_WIDE, _BAND = 192, 256


class Gram(Proposer):
    """Proposes by ``|x|^2 + |y|^2 - 2 x . y`` about a centre of the points."""

    reusable = True

    def __init__(self, points: Tensor, mask: Tensor | None) -> None:
        self._points, self._mask = points, mask
        self._dtype = torch.float32 if full_float32() else torch.float64
        step = max(1, points.shape[1] // _CENTRE_SAMPLE)
        if mask is None:
            self._origin = points[:, ::step].mean(1, keepdim=True)
        else:
            self._origin = points[:, ::step].where(mask[:, ::step, None], math.nan).nanmean(1, keepdim=True)
        self._origin = self._origin.to(torch.promote_types(points.dtype, self._dtype))
        self._centred, self._squares = self._place(points)

    def _place(self, points: Tensor) -> tuple[Tensor, Tensor]:
        centred = (points - self._origin).to(self._dtype)
        return centred, torch.linalg.vector_norm(centred, dim=-1, keepdim=True).square_()

    def __str__(self) -> str:
        return f"one plain product in {self._dtype}"

    @cached_property
    def _own_scores(self) -> Tensor:
        """All the points' scores, kept for a wider search. Each product serves both of its points."""
        centred, squares = self._centred, self._squares
        scores = empty_on_host((*centred.shape[:2], centred.shape[1]), centred.dtype)
        for start in range(0, centred.shape[1], _BAND):
            rows, rest = slice(start, start + _BAND), slice(start, None)
            band = _scores(centred[:, rows], squares[:, rows], centred[:, rest], squares[:, rest])
            scores[:, rows, rest], scores[:, rest, rows] = band, band.mT
        return scores

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        (n_clouds, n_points, n_features), own = self._centred.shape, queries is self._points
        asking, squares = (self._centred, self._squares) if own else self._place(queries)
        kept = own and n_features >= _WIDE and n_points > _BAND
        kept = kept and 16 * n_clouds * n_points**2 <= budget(queries.device)
        # A score is off by at most error (|x| + |y|)^2, twice the textbook bound, which also covers the
        # centring. For a point nearer than sqrt(score), that is below error (8 |x|^2 + 2 score).
        limits = torch.finfo(self._dtype)
        error = (n_features + 8) * limits.eps
        # Beyond a 16th of the largest number a sum may overflow. The slack then does too, and no floor holds.
        slack = (16 * squares).mul_(-error / 2).sub_(n_features * limits.tiny / limits.eps)
        select = smallest_coarsely if self._dtype == torch.float32 else smallest
        for rows in chunks(queries.shape[1], n_clouds * n_points * 2, queries.device, least=128):
            if kept:
                scores = self._own_scores[:, rows].clone()
            else:
                scores = _scores(asking[:, rows], squares[:, rows], self._centred, self._squares)
            if self._mask is not None:
                scores.masked_fill_(~self._mask[:, None], math.inf)
            scores, indices = select(scores, count)
            floor = slack[:, rows, 0].add(scores[..., -1].clamp_max(limits.max / 16), alpha=1 - 2 * error)
            yield Proposal(rows, indices[..., :-1], floor.clamp_min_(0).sqrt_())


def _scores(rows: Tensor, row_squares: Tensor, columns: Tensor, column_squares: Tensor) -> Tensor:
    return (row_squares + column_squares.mT).baddbmm_(rows, columns.mT, alpha=-2)
