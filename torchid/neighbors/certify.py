"""Refining proposed candidates from their coordinate differences, and certifying the result.

The short cuts that read a value are for the CPU. On a GPU they would keep the host from running ahead.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchid.neighbors.select import keep_nearest
from torchid.neighbors.space import Space
from torchid.numerics import flagged_rows, take_rows

# Refining this many coordinates takes longer than picking out the rows that need it.
_CPU_TWO_STAGES, _CUDA_TWO_STAGES = 2**19, 2**26
# The most that a refined length can be off by, with room to spare.
_REFINE_ERROR = {torch.float32: 1e-5, torch.float64: 1e-9}
_SLIGHT = 1e-9
# With a larger shortfall, the candidates are too random for their spread to tell anything.
_COARSE = 0.1


class Candidates(NamedTuple):
    """``(batch, rows, ...)`` queries with a back end's `Proposal`, and the point that each must not find."""

    queries: Tensor
    indices: Tensor
    floors: Tensor
    own: Tensor


class Settled(NamedTuple):
    """``(batch, rows, k)`` lengths and indices, and ``(batch, rows)`` a gap, negative if certified.

    Otherwise the gap is the share by which the floor falls short of the farthest candidate: large if the
    screen was too coarse, slight if more candidates would do, and 0 if the candidates ran out within a tie.
    """

    lengths: Tensor
    indices: Tensor
    gap: Tensor


def settle(candidates: Candidates, points: Tensor, mask: Tensor | None, space: Space, k: int) -> Settled:
    """The best ``k`` of the candidates. Spare ones are refined only for the rows that need them."""
    queries, indices, floors, own = candidates
    n_points = points.shape[1]
    if indices.shape[-1] > n_points:
        everything = torch.arange(n_points, device=own.device).expand(*own.shape, -1)
        everything = torch.nn.functional.pad(everything, (0, max(1, k + 1 - n_points)), value=n_points)
        candidates = candidates._replace(
            indices=everything.masked_fill(everything == own[..., None], n_points)
        )
        settled = _certify(candidates, points, mask, space, k)
        return settled._replace(gap=torch.full_like(settled.gap, -1))

    # With copies, a point is not always its own first candidate, and may not be one at all.
    if own.is_cpu and torch.equal(indices[..., 0], own):
        indices, floors = indices[..., 1:], floors[..., 1:]
    else:
        past_own = (indices[..., :-1] == own[..., None]).cumsum(-1, dtype=torch.int32) > 0
        indices, floors = (values[..., 1:].where(past_own, values[..., :-1]) for values in (indices, floors))
    candidates = Candidates(queries, indices, floors, own)
    width = k + k // 8 + 1
    work = indices.numel() * queries.shape[-1]
    if width + 2 >= indices.shape[-1] or work < (_CPU_TWO_STAGES if own.is_cpu else _CUDA_TWO_STAGES):
        return _certify(candidates, points, mask, space, k)
    settled = _certify(
        Candidates(queries, indices[..., :width], floors[..., :width], own), points, mask, space, k
    )
    again = flagged_rows(settled.gap >= 0)
    if again.numel():
        better = _certify(Candidates(*(take_rows(x, again) for x in candidates)), points, mask, space, k)
        at = torch.arange(len(again), device=again.device)[:, None], again
        for values, replacement in zip(settled, better, strict=True):
            values[at] = replacement
    return settled


def _certify(candidates: Candidates, points: Tensor, mask: Tensor | None, space: Space, k: int) -> Settled:
    """Refine all candidates but the last, whose floor holds for every other point."""
    indices, floor = candidates.indices[..., :-1].contiguous(), candidates.floors[..., -1]
    n_refined, missing = indices.shape[-1], None
    if mask is not None or not indices.is_cpu or int(indices.max()) >= points.shape[1]:
        missing, indices = indices >= points.shape[1], indices.clamp_max(points.shape[1] - 1)
        if mask is not None:
            missing |= ~mask.gather(1, indices.flatten(1)).view_as(indices)
    refined = space.lengths(candidates.queries, points, indices)
    lengths = refined if missing is None else refined.masked_fill(missing, math.inf)
    lengths, indices = keep_nearest(lengths, indices, k)
    last = lengths[..., -1]
    certified = floor > last * (1 + _REFINE_ERROR[last.dtype])
    if certified.is_cpu and bool(certified.all()):
        return Settled(lengths, indices, torch.full_like(last, -1))
    farthest = (refined if missing is None else refined.masked_fill_(missing, 0)).amax(-1)
    shortfall = (1 - floor / farthest).nan_to_num(1.0).clamp(_SLIGHT, 1)
    # Several times the candidates reach about this much farther, which may be enough.
    gap = shortfall.masked_fill(shortfall < (3 * (1 - last / farthest)).clamp_max(_COARSE), _SLIGHT)
    gap.masked_fill_((farthest == last) & ((n_refined > k) | (last == 0)), 0)
    return Settled(lengths, indices, gap.masked_fill(certified, -1).to(last.dtype))
