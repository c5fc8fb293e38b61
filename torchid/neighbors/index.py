"""The exact search within one device's memory: propose, refine, certify, and redo what is left."""

from functools import partial

import torch
from torch import Tensor

from torchid.neighbors.backends.chain import backend_chain, ranking
from torchid.neighbors.backends.integers import Coding
from torchid.neighbors.backends.proposal import Proposer, Tree
from torchid.neighbors.certify import Candidates, Settled, settle
from torchid.neighbors.redundancy.identical import identical_rows
from torchid.neighbors.space import Space
from torchid.numerics import flagged_rows, take_rows

_WIDENING = 4
# The last back end measures every pair. While a candidate costs less, more of them may see past a knot.
_PAIRS_PER_CANDIDATE = 128
_WORTH_THINNING = 64
# Refining more candidates in a tie costs about as much per coordinate as ranking this many points.
_RANKED_PER_COORDINATE = 16
# With at most this share of a cloud unmasked, a copy of those points is quicker to search.
_WORTH_COMPACTING = 0.9


class Index:
    """Prepared ``(batch, points, features)``, of which ``mask`` marks those that can be found."""

    def __init__(self, points: Tensor, mask: Tensor | None, space: Space, backend: str) -> None:
        self.points, self.mask, self.space, self.backend = points, mask, space, backend
        self._tree: Tree | None = None
        self._kept: Tensor | None = None
        if mask is not None and len(points) == 1 and space.metric != "precomputed":
            kept = mask[0].nonzero()[:, 0]
            if 0 < len(kept) <= _WORTH_COMPACTING * points.shape[1]:
                self._kept, self._compact = kept, Index(take_rows(points, kept[None]), None, space, backend)

    def nearest(self, queries: Tensor, k: int, own: Tensor, wanted: Tensor | None) -> tuple[Tensor, Tensor]:
        """``(batch, queries, k)`` lengths and indices; the length is inf where the points run out.

        ``own`` is the ``(batch, queries)`` index that each query must not find, or one out of range. Rows
        outside ``wanted`` are left uncertified.
        """
        if self._kept is not None:
            return self._among_kept(queries, k, own, self._kept)
        if self._tree is None:
            chain = backend_chain(self.points, queries, k, self.space, self.backend)
            proposer = chain[0](self.points, self.mask)
            self._tree = proposer if isinstance(proposer, Tree) else None
        else:
            chain, proposer = [partial(Tree, space=self.space)], self._tree
        mask = self.mask
        # Besides the k neighbours: the query itself, and one candidate whose floor certifies the others.
        count, needed = k + 2 + proposer.spares(k), k + 1
        lengths, indices, gap = self._round(proposer, queries, own, mask, k, count, needed)
        if wanted is not None:
            gap.masked_fill_(~wanted, -1)

        can_thin = can_rank = self.space.metric != "precomputed"
        while (rows := flagged_rows(gap >= 0)).numel():
            shortfall, early = gap[gap >= 0], None
            if can_thin and int((shortfall == 0).sum()) > _WORTH_THINNING:
                # Ties go to the lower index, so no row needs more than the first k + 1 copies of a point.
                can_thin, early = False, identical_rows(self.points, mask)[1] <= k
            if early is not None and not bool(early.all()):
                mask = early if mask is None else mask & early
                proposer = chain[0](self.points, mask)
            elif can_rank and len(shortfall) > _WORTH_THINNING and (coding := self._coding(queries, count)):
                can_rank, chain, count = False, [ranking(coding, queries.device)], k + 2
                proposer = chain[0](self.points, mask)
            elif (
                len(chain) > 1 + (count * _PAIRS_PER_CANDIDATE < self.points.shape[1])
                and float(shortfall.median()) > 1 / count
            ):
                chain = chain[1:]
                proposer = chain[0](self.points, mask)
            else:
                count, needed = _WIDENING * count, _WIDENING * needed
            redone = self._round(
                proposer, take_rows(queries, rows), own.gather(1, rows), mask, k, count, needed
            )
            clouds, places = (gap.gather(1, rows) >= 0).nonzero().unbind(1)
            for values, replacement in zip((lengths, indices, gap), redone, strict=True):
                values[clouds, rows[clouds, places]] = replacement[clouds, places]
        return lengths, indices

    def _coding(self, queries: Tensor, count: int) -> Coding | None:
        """The coding of whole numbers, if ranking all of them costs less than more candidates would."""
        _, n_points, n_features = self.points.shape
        affordable = _RANKED_PER_COORDINATE * count * n_features // n_points
        return Coding.of(self.points, queries, self.space, affordable + 1) if affordable else None

    def _among_kept(self, queries: Tensor, k: int, own: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        compact, places = self._compact, torch.searchsorted(kept, own.contiguous()).clamp_max(len(kept) - 1)
        own = places.where(kept[places] == own, -1)
        if queries is not self.points:
            lengths, indices = compact.nearest(queries, k, own, None)
            return lengths, kept[indices]
        lengths, indices = compact.nearest(compact.points, k, own[:, kept], None)
        # A masked point takes the results of some other.
        places = torch.zeros_like(own).index_copy_(1, kept, torch.arange(len(kept), device=kept.device)[None])
        return take_rows(lengths, places), take_rows(kept[indices], places)

    def _round(
        self,
        proposer: Proposer,
        queries: Tensor,
        own: Tensor,
        mask: Tensor | None,
        k: int,
        count: int,
        needed: int,
    ) -> Settled:
        count, shape = min(count, self.points.shape[1] + 1), (*own.shape, k)
        whole = Settled(queries.new_empty(shape), own.new_empty(shape), queries.new_empty(own.shape))
        for rows, indices, floors in proposer.propose(queries, count, min(needed, count)):
            asking = queries[:, rows] if isinstance(rows, slice) else take_rows(queries, rows[None])
            part = settle(Candidates(asking, indices, floors, own[:, rows]), self.points, mask, self.space, k)
            if isinstance(rows, slice) and part.gap.shape == own.shape:
                return part
            for values, found in zip(whole, part, strict=True):
                if isinstance(rows, slice):
                    values[:, rows] = found
                else:
                    values.index_copy_(1, rows, found)
        return whole
