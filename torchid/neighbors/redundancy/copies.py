"""Telling copies of a row from its true neighbours, by a gap in their distances that chance can't explain.

A tolerance taken from the dtype fails both ways: near-copies that were widened or saved as text escape it,
and it swallows the real neighbours of a tight cluster far from the origin.
"""

import math

import torch
from torch import Tensor

from torchid.distributed import all_reduce_sum, gather_rows
from torchid.neighbors.api import count_points
from torchid.neighbors.cloud import Cloud
from torchid.numerics import flagged_rows, take_rows

# A few copies must be this many times nearer than the next point, and than points usually are...
_GAP = 20.0
_FEW = 8
# ... and more of them by the root of their number. A group above this share of the distinct rows could as
# well be a real cluster, and needs the wider gap.
_CLUSTER_SHARE, _CLUSTER_GAP = 0.2, 1e4
# Groups of more than some rows are only looked for where that many lie within this share of the extent.
_SOME, _MAX_GROUP, _PACKED = 32, 1024, 1e-2
_BEYOND = 32
"""Ratios beyond a gap that give the local dimension, against which the gap is judged."""
_FALSE_DISCOVERY_RATE = 1e-3
_PROBES = 8
# Places among the rows. Copies often follow their original, or recur at a fixed stride.
_IRREGULAR = [i**2 * math.e % 1 for i in range(1, 17)]


def first_copies(
    cloud: Cloud, rows: Tensor, lengths: Tensor, indices: Tensor, valid: Tensor
) -> Tensor | None:
    """For each of the ``(batch, rows)``, the lowest index among its copies, or its own if it has none.

    ``lengths`` and ``indices`` are those rows' neighbours, at least two each; ``valid`` marks the rows to
    judge. Exact copies are reported alone, since they hide the gaps around them: call again without them.
    Returns None if no row is even suspect.
    """
    # Where a group has more members than there are neighbours here, all of them lie before its gap.
    farthest = lengths[..., -1].where(valid, math.inf)
    extent = _extent(cloud)
    crowded = farthest < extent / (2 * _GAP)
    if not bool(all_reduce_sum(((_GAP * lengths[..., 0] <= farthest) & valid | crowded).sum(), cloud.group)):
        return None
    own = rows + cloud.offset
    exact = valid & (lengths[..., 0] == 0)
    steps = (lengths[..., 1:] / lengths[..., :-1]).where(lengths[..., 1:].isfinite(), 0)
    gaps = steps > _needed_gap(torch.arange(1, lengths.shape[-1], device=own.device))
    gapped, many = valid & gaps.any(-1), valid & gaps[..., _FEW:].any(-1)
    any_exact, any_gapped, any_many, any_crowded = all_reduce_sum(
        torch.stack([exact, gapped, many, crowded]).sum((1, 2)), cloud.group
    ).tolist()
    if any_exact:
        return indices[..., 0].where(exact, own)

    size, any_hidden = _FEW, False
    if any_crowded:
        tightest = farthest.topk(min(_PROBES, rows.shape[1]), largest=False).indices
        probes = rows.gather(1, tightest), valid.gather(1, tightest)
        size, radius = _hidden_groups(cloud, *probes, farthest, extent)
        if any_hidden := bool(radius.any()):
            gapped |= valid & (farthest <= 10 * radius)
            any_gapped = int(all_reduce_sum(gapped.sum(), cloud.group))
    if not any_gapped:
        return None
    if any_many:
        size = max(size, min(steps.shape[-1], _MAX_GROUP))

    suspects, n_rows = flagged_rows(gapped), _sum(cloud, valid)
    if not any_hidden and _chance_explains(cloud, take_rows(lengths, suspects), n_rows):
        return None
    wide, named = cloud.neighbors(min(size + _BEYOND + 1, cloud.size - 1), rows.gather(1, suspects))
    n_copies, radius, beyond, log_p = _largest_gap(wide.double(), size)
    judged = gapped.gather(1, suspects) & (n_copies > 0)
    spacing = lengths[..., 0].double().scatter(1, suspects, beyond.where(judged, wide[..., 0]))
    usual = (_sum(cloud, spacing.log().where(valid & spacing.isfinite(), 0.0)) / n_rows).exp()
    n_distinct = _distinct(cloud, judged, n_copies, n_rows)
    judged &= _stands_apart(n_copies, n_distinct, torch.minimum(beyond, usual) / radius)
    judged &= log_p <= _discovery_level(cloud, log_p.where(judged, 0.0), n_rows)
    inside = judged[..., None] & (torch.arange(wide.shape[-1], device=own.device) < n_copies[..., None])
    lowest = named.where(inside, cloud.size).amin(-1)
    return own.scatter(1, suspects, lowest.where(judged, own.gather(1, suspects)))


def _chance_explains(cloud: Cloud, lengths: Tensor, n_rows: Tensor) -> bool:
    """Whether the gaps in these rows would be no discovery even if every feature were a dimension."""
    ranks = torch.arange(1, lengths.shape[-1], device=lengths.device)
    log_p = -cloud.points.shape[-1] * (ranks * lengths.double().log().diff()).nan_to_num(0.0).amax(-1)
    return bool(_discovery_level(cloud, log_p, n_rows).isinf().all())


def _sum(cloud: Cloud, values: Tensor) -> Tensor:
    return all_reduce_sum(values.sum(1, keepdim=True), cloud.group)


def _distinct(cloud: Cloud, grouped: Tensor, n_copies: Tensor, n_rows: Tensor) -> Tensor:
    """``(batch, 1)`` points left if these of ``n_rows`` rows, perhaps a sample, merged with their copies."""
    return count_points(cloud)[:, None] * (1 - _sum(cloud, grouped * n_copies / (n_copies + 1)) / n_rows)


def _needed_gap(n_copies: Tensor) -> Tensor:
    return _GAP * (n_copies / _FEW).clamp_min(1).sqrt()


def _stands_apart(n_copies: Tensor, n_distinct: Tensor, gap: Tensor) -> Tensor:
    """Whether a group is tight enough for its size. A few large clusters are the data themselves."""
    small = n_copies <= (_CLUSTER_SHARE * n_distinct).clamp_min(_FEW)
    return (gap > _needed_gap(n_copies).where(small, _CLUSTER_GAP)) & (n_copies < n_distinct)


def _extent(cloud: Cloud) -> Tensor:
    """``(batch, 1)``: a rough diameter of each cloud, from a few of its rows."""
    n_clouds, n_points, _ = cloud.points.shape
    extent = torch.zeros(n_clouds, 1, dtype=torch.float64, device=cloud.device)
    if n_points:
        picks = torch.tensor([int(share * n_points) for share in _IRREGULAR], device=cloud.points.device)
        sample = cloud.space.prepare(cloud.points[:, picks], cloud.device)
        spans = (
            sample[:, 0] if cloud.space.metric == "precomputed" else cloud.space.norm(sample - sample[:, :1])
        )
        extent = spans.amax(1, keepdim=True).double()
    return gather_rows(extent[None], cloud.group).amax(0)


def _hidden_groups(
    cloud: Cloud, probes: Tensor, valid: Tensor, farthest: Tensor, extent: Tensor
) -> tuple[int, Tensor]:
    """Look for copies of the probes: how many, and ``(batch, 1)`` their largest radius."""
    for most in (_SOME, _MAX_GROUP):
        wide = cloud.neighbors(min(most + _BEYOND + 1, cloud.size - 1), probes)[0].double()
        packed = valid & (wide[..., :most][..., -1] < _PACKED * extent)
        if most == _MAX_GROUP or not bool(all_reduce_sum(packed.sum(), cloud.group)):
            break
    n_copies, radius, _, log_p = _largest_gap(wide, most)
    convincing = valid & (n_copies > 1) & (log_p < math.log(_FALSE_DISCOVERY_RATE))
    seen = torch.stack([n_copies, radius], -1).where(convincing[..., None], 0.0)
    n_copies, radius = gather_rows(seen.transpose(0, 1), cloud.group).amax(0).T[..., None]
    plausible = n_copies < _distinct(
        cloud, farthest <= 10 * radius, n_copies, _sum(cloud, farthest.isfinite())
    )
    return max(_FEW, int((n_copies * plausible).max())), radius * plausible


def _largest_gap(lengths: Tensor, max_copies: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Per row: the neighbours before its widest gap (0 if none is wide), the lengths on either side, log p.

    The terms t_j = j log(r_(j+1) / r_j) are independent exponentials of rate d. Whatever d is, one exceeds x
    times the sum of m others with probability (1 + x)^-m.
    """
    ranks = torch.arange(1, lengths.shape[-1], device=lengths.device)
    gaps = lengths.log().diff().nan_to_num(0.0, 0.0, 0.0)
    widest, place = (gaps * (gaps > _needed_gap(ranks).log()))[..., :max_copies].max(-1, keepdim=True)
    following = (ranks > place + 1) & (ranks <= place + 1 + _BEYOND) & lengths[..., 1:].isfinite()
    ratio = (place + 1) * widest / (ranks * gaps * following).sum(-1, keepdim=True)
    log_p = (-following.sum(-1, keepdim=True) * ratio.log1p()).nan_to_num(0.0)
    results = ((place + 1) * (widest > 0), lengths.gather(-1, place), lengths.gather(-1, place + 1), log_p)
    n_copies, radius, beyond, log_p = (values[..., 0] for values in results)
    return n_copies, radius, beyond, log_p


def _discovery_level(cloud: Cloud, log_p: Tensor, n_rows: Tensor) -> Tensor:
    """``(batch, 1)`` Benjamini-Hochberg threshold on log p: many gaps together convince where one doesn't."""
    ordered = gather_rows(log_p.T, cloud.group).T.sort(1).values
    levels = (
        _FALSE_DISCOVERY_RATE * torch.arange(1, ordered.shape[1] + 1, device=log_p.device) / n_rows
    ).log()
    return levels.where(ordered <= levels, -math.inf).amax(1, keepdim=True)
