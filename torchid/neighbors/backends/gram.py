"""The back end for small clouds on the CPU: one plain product, without rounding."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from torchid.memory import budget, chunks, empty_like
from torchid.neighbors.backends.proposal import Proposal, Proposer
from torchid.neighbors.select import smallest, smallest_coarsely
from torchid.numerics import LONG_PRODUCT, full_float32, gram

_CENTRE_SAMPLE = 16
# Sorting whole rows beats minima of blocks unless few are wanted. Longer rows would leave a score few bits.
_SHORT_ROW = 2**14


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
        centred = empty_like(points, points.shape, self._dtype)
        for rows in chunks(points.shape[1], 8 * len(points) * points.shape[2], points.device):
            torch.sub(points[:, rows], self._origin, out=centred[:, rows])
        return centred, torch.linalg.vector_norm(centred, dim=-1, keepdim=True).square_()

    def __str__(self) -> str:
        return f"one plain product in {self._dtype}"

    @cached_property
    def _own_products(self) -> Tensor:
        """Each serves both of its points, and any wider search that follows."""
        return gram(self._centred)

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        (n_clouds, n_points, n_features), own = self._centred.shape, queries is self._points
        asking, squares = (self._centred, self._squares) if own else self._place(queries)
        kept = own and n_features >= LONG_PRODUCT and 16 * n_clouds * n_points**2 <= budget(queries.device)
        across = self._squares.mT
        across = across if self._mask is None else across.masked_fill(~self._mask[:, None], math.inf)
        # A score is off by at most error (|x| + |y|)^2, twice the textbook bound, which also covers the
        # centring. For a point nearer than sqrt(score), that is below error (8 |x|^2 + 2 score).
        limits = torch.finfo(self._dtype)
        error = (n_features + 8) * limits.eps
        # Beyond a 16th of the largest number a sum may overflow. The slack then does too, and no floor holds.
        slack = (16 * squares).mul_(-error / 2).sub_(n_features * limits.tiny / limits.eps)
        short = self._dtype == torch.float32 and n_points < min(10 * count**2, _SHORT_ROW)
        select = smallest_coarsely if short else smallest
        for rows in chunks(queries.shape[1], n_clouds * n_points * 2, queries.device, least=128):
            scores = squares[:, rows] + across
            if kept:
                scores.sub_(self._own_products[:, rows], alpha=2)
            else:
                scores.baddbmm_(asking[:, rows], self._centred.mT, alpha=-2)
            scores, indices = select(scores, count)
            floor = slack[:, rows, 0].add(scores[..., -1].clamp_max(limits.max / 16), alpha=1 - 2 * error)
            yield Proposal(rows, indices[..., :-1], floor.clamp_min_(0).sqrt_())
