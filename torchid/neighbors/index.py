"""The exact search within one device's memory: propose, refine, certify, and redo what is left."""

import math

import torch
from torch import Tensor

from torchid.neighbors.backends import Rung, ladder
from torchid.neighbors.identical import identical_rows
from torchid.neighbors.proposal import Proposal, Proposer, Tree
from torchid.neighbors.space import Space, flagged_rows, take_rows

_WIDENING = 4
# Refining this many coordinates takes longer than picking out the rows that need it.
_WORTH_TWO_STAGES = {"cpu": 2**20, "cuda": 2**26}


def keep_nearest(lengths: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The first ``k`` of each row by length, then by index."""
    indices, order = indices.sort(-1)
    lengths, order = lengths.gather(-1, order).sort(dim=-1, stable=True)
    return lengths[..., :k], indices.gather(-1, order[..., :k])


class Index:
    """Prepared ``(batch, points, features)``, of which ``mask`` marks those that can be found."""

    def __init__(self, points: Tensor, mask: Tensor | None, space: Space, backend: str) -> None:
        self.points, self.mask, self.space, self.backend = points, mask, space, backend
        self._tree: Tree | None = None

    def nearest(self, queries: Tensor, k: int, wanted: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """``(batch, queries, k)`` lengths and indices; the length is inf where the points run out.

        A query that is one of the points finds itself. Rows outside ``wanted`` are left undefined.
        """
        n_clouds, n_points, _ = self.points.shape
        shape = (n_clouds, queries.shape[1], k)
        lengths = queries.new_full(shape, math.inf)
        indices = torch.zeros(shape, dtype=torch.int64, device=queries.device)
        rungs = ladder(self.points, shape[1], k, self.space, self.backend)
        mask, rows, asking = self.mask, None, queries
        proposer = self._bind(rungs.pop(0), mask)
        # The tree's floors are exact, so that one spare candidate settles everything but a tie.
        count, needed = k + 1 if isinstance(proposer, Tree) else k + k // 2 + 6, k
        thinned = self.space.metric == "precomputed"
        while True:
            count = min(count, n_points + 1)
            blur = queries.new_empty(asking.shape[:2])
            for proposal in proposer.propose(asking, count, min(needed, count)):
                found, named, blur[:, proposal.rows] = self._settle(asking, proposal, k, mask)
                if rows is None:
                    lengths[:, proposal.rows, : found.shape[-1]] = found
                    indices[:, proposal.rows, : found.shape[-1]] = named
                else:
                    at = torch.arange(n_clouds, device=rows.device)[:, None], rows[:, proposal.rows]
                    redone = wanted[:, proposal.rows, None]  # type: ignore[index]
                    lengths[at] = found.where(redone, lengths[at])
                    indices[at] = named.where(redone, indices[at])
            pending = blur >= 0 if wanted is None else (blur >= 0) & wanted
            left = flagged_rows(pending)
            if not left.numel():
                return lengths, indices
            rows = left if rows is None else rows.gather(1, left)
            asking, wanted, blur = take_rows(queries, rows), pending.gather(1, left), blur[pending]

            if not thinned and int((blur == 0).sum()) > 64:
                # Ties go to the lower index, so no row needs more than the first k of a point's copies.
                thinned, early = True, identical_rows(self.points, mask)[1] < k
                if not bool(early.all()):
                    mask = early if mask is None else mask & early
                    rungs = ladder(self.points, asking.shape[1], k, self.space, self.backend)
                    proposer = rungs.pop(0)(self.points, mask)
            if rungs and float(blur.median()) > 1 / count:
                proposer = rungs.pop(0)(self.points, mask)
            else:
                count, needed = _WIDENING * count, _WIDENING * needed

    def _bind(self, rung: Rung, mask: Tensor | None) -> Proposer:
        proposer = self._tree or rung(self.points, mask)
        if isinstance(proposer, Tree):
            self._tree = proposer
        return proposer

    def _settle(
        self, queries: Tensor, proposal: Proposal, k: int, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Refine and certify. Returns lengths, indices, and per row the blur (negative if certified)."""
        rows, candidates, floors = proposal
        queries = queries.index_select(1, rows)
        width = k + k // 8
        two_stages = candidates.numel() * queries.shape[-1] > _WORTH_TWO_STAGES.get(queries.device.type, 0)
        if not two_stages or width + 1 >= candidates.shape[-1]:
            return self._certify(queries, candidates, floors, k, mask)
        first = self._certify(queries, candidates[..., : width + 1], floors[..., : width + 1], k, mask)
        again = flagged_rows(first[2] >= 0)
        if again.numel():
            inputs = (take_rows(values, again) for values in (queries, candidates, floors))
            at = torch.arange(len(again), device=again.device)[:, None], again
            for values, better in zip(first, self._certify(*inputs, k, mask), strict=True):  # type: ignore[call-arg]
                values[at] = better
        return first

    def _certify(
        self, queries: Tensor, candidates: Tensor, floors: Tensor, k: int, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Refine all candidates but the last, whose floor holds for every other point.

        The blur of an uncertified row is the share by which that floor falls short of its farthest
        candidate: large if the screen was too coarse, and 0 if the candidates ran out within a tie.
        """
        n_points = self.points.shape[1]
        exhaustive = candidates.shape[-1] > n_points
        if exhaustive:
            candidates = torch.arange(n_points, device=queries.device).expand(*candidates.shape[:2], -1)
        else:
            candidates = candidates[..., :-1]
        indices = candidates.clamp_max(n_points - 1)
        missing = candidates >= n_points
        if mask is not None:
            missing = missing | ~mask.gather(1, indices.flatten(1)).view_as(indices)
        lengths = self.space.lengths(queries, self.points, indices).masked_fill_(missing, math.inf)
        farthest = lengths.nan_to_num(posinf=0.0).amax(-1)
        lengths, indices = keep_nearest(lengths, indices, k)
        floor, last = floors[..., -1], lengths[..., -1]
        blur = (1 - floor / farthest).clamp(1e-9, 1).nan_to_num(1.0).masked_fill(farthest == last, 0)
        certified = floor > last * (1 + 4 * torch.finfo(last.dtype).eps)
        return lengths, indices, blur.masked_fill(certified | exhaustive, -1).to(lengths.dtype)
