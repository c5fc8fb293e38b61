"""The exact search within one device's memory: propose, refine, certify, and redo what is left."""

import logging
import math

import torch
from torch import Tensor

from torchid.neighbors.backends.chain import Backend, backend_chain, integer_ranking
from torchid.neighbors.backends.proposal import Everything, Proposer
from torchid.neighbors.certify import Refined, refine
from torchid.neighbors.redundancy.identical import identical_rows
from torchid.neighbors.space import Space
from torchid.numerics import flagged_rows, take_rows
from torchid.readback import read

LOG = logging.getLogger("torchid.neighbors")
_WIDENING = 4
# The last back end measures every pair. While a candidate costs less, more of them may see past a knot.
_PAIRS_PER_CANDIDATE = 128
# Refining one coordinate of a candidate costs about as much as ranking this many points of whole numbers.
_RANKED_PER_COORDINATE = 16


class Index:
    """Prepared ``(batch, points, features)``, of which ``mask`` marks those that can be found.

    A single cloud is copied without its masked rows, so only the back ends that take batches see a mask.
    """

    def __init__(self, points: Tensor, mask: Tensor | None, space: Space, backend: str) -> None:
        self.points, self._space, self._backend = points, space, backend
        self._targets, self._mask, self._kept = points, mask, None
        if mask is not None and len(points) == 1 and space.metric != "precomputed":
            self._mask, kept = None, mask[0].nonzero()[:, 0]
            if len(kept) < points.shape[1]:
                self._targets, self._kept = take_rows(points, kept[None]), kept
        self._built: dict[str, Proposer] = {}

    def nearest(self, queries: Tensor, k: int, own: Tensor, wanted: Tensor | None) -> tuple[Tensor, Tensor]:
        """``(batch, queries, k)`` lengths and indices; the length is inf where the points run out.

        ``own`` is the ``(batch, queries)`` index that each query must not find, or one out of range. Rows
        outside ``wanted`` are left uncertified.
        """
        kept = self._kept
        if kept is None:
            return self._search(queries, k, own, wanted)
        if not len(kept):
            return queries.new_full((*own.shape, k), math.inf), own.new_zeros(*own.shape, k)
        places = torch.searchsorted(kept, own.contiguous()).clamp_max(len(kept) - 1)
        own = places.where(kept[places] == own, -1)
        if queries is not self.points:
            lengths, indices = self._search(queries, k, own, wanted)
            return lengths, kept[indices]
        lengths, indices = self._search(self._targets, k, own[:, kept], None)
        # A masked point takes the results of some other.
        places = torch.zeros_like(own).index_copy_(1, kept, torch.arange(len(kept), device=kept.device)[None])
        return take_rows(lengths, places), take_rows(kept[indices], places)

    def _search(self, queries: Tensor, k: int, own: Tensor, wanted: Tensor | None) -> tuple[Tensor, Tensor]:
        chain = backend_chain(self._targets, queries, k, self._space, self._backend, built=self._built)
        return self._certified(chain, 1, queries, k, own, wanted)

    def _certified(
        self,
        chain: list[Backend],
        widening: int,
        queries: Tensor,
        k: int,
        own: Tensor,
        wanted: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """One round of the chain's first back end, and as many more as its uncertified rows need."""
        found, count = self._round(chain[0], widening, queries, k, own)
        (lengths, indices, _), done = found, found.certified()
        done = done if wanted is None else done | ~wanted
        if not read(done)[0].all():
            rows, coarse = flagged_rows(left := ~done), found.margin(left) < 1 - 1 / count
            job = take_rows(queries, rows), k, own.gather(1, rows), left.gather(1, rows)
            clouds, places = job[-1].nonzero().unbind(1)
            for values, redone in zip(
                (lengths, indices), self._redo(chain, widening, count, coarse, *job), strict=True
            ):
                values[clouds, rows[clouds, places]] = redone[clouds, places]
        return lengths, indices

    def _redo(
        self,
        chain: list[Backend],
        widening: int,
        count: int,
        coarse: bool,
        queries: Tensor,
        k: int,
        own: Tensor,
        wanted: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Search again: in a higher precision if the floors were ``coarse``, else past the ties."""
        points, (_, n_points, n_features), job = self._targets, self._targets.shape, (queries, k, own, wanted)
        if coarse and len(chain) > 1 + (count * _PAIRS_PER_CANDIDATE < n_points):
            return self._certified(chain[1:], widening, *job)
        # The two remedies for wide ties each read all the points, which must cost less than wider rounds.
        if queries.shape[1] * count > n_points and self._space.metric != "precomputed":
            # Ties go to the lower index, so no row needs more than the first k + 1 copies of a point.
            if not bool((early := identical_rows(points, self._mask)[1] <= k).all()):
                mask = early if self._mask is None else self._mask & early
                return Index(points, mask, self._space, self._backend).nearest(*job)
            max_levels = _RANKED_PER_COORDINATE * count * n_features // n_points
            if max_levels and (ranking := integer_ranking(points, queries, self._space, max_levels + 1)):
                return self._certified([ranking], 1, *job)
        return self._certified(chain, _WIDENING * widening, *job)

    def _round(
        self, backend: Backend, widening: int, queries: Tensor, k: int, own: Tensor
    ) -> tuple[Refined, int]:
        points, mask = self._targets, self._mask
        # Besides the k neighbours: the query itself, and one candidate whose floor certifies the others.
        count = widening * (k + 2 + backend.spares(k))
        if count > points.shape[1]:
            proposer: Proposer = Everything(points, k)
        elif (proposer := self._built.get(backend.name)) is None:  # type: ignore[assignment]
            proposer = backend.bind(points, mask)
            if proposer.reusable:
                self._built[backend.name] = proposer
        shape = (*own.shape, k)
        whole = Refined(queries.new_empty(shape), own.new_empty(shape), queries.new_empty(own.shape))
        for proposal in proposer.propose(queries, count, widening * (k + 1)):
            rows = proposal.rows
            asking = queries[:, rows] if isinstance(rows, slice) else take_rows(queries, rows[None])
            part = refine(proposal, asking, own[:, rows], points, mask, self._space, k)
            if isinstance(rows, slice) and part.floor.shape == own.shape:
                whole = part
                break
            for values, found in zip(whole, part, strict=True):
                if isinstance(rows, slice):
                    values[:, rows] = found
                else:
                    values[0].index_copy_(0, rows, found[0])
        LOG.info(
            "%d queries x %d points, %d candidates each: %s", own.numel(), points.shape[1], count, proposer
        )
        return whole, count
