"""Repeats: a few rows that are each other's nearest, before a gap that chance does not explain.

Among independent rows the spacings ``j log(r_(j+1) / r_j)`` are exponential with rate d, the dimension. A
tolerance taken from the dtype would miss near-copies saved as text, and swallow a tight cluster.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchid.memory import chunks
from torchid.neighbors.redundancy.identical import COPY_GAP
from torchid.numerics import quantile

MOST_REPEATS = 11
"""Of one row. A larger group can show a dimension of its own, and may be a cluster."""
# The spacings after a gap that it is judged against: all of these, and the next few, where a thin part of the
# data still shows its own lower dimension.
_BEYOND, _NEXT = 32, 6
WIDTH = MOST_REPEATS + _BEYOND + 1
"""The neighbours that the test reads."""
# Higher readings come from ties and noise, and would make a gap of a few percent look wide.
HIGHEST_DIMENSION = 40
# The log of the widest gap that curvature may explain. Half way to that of copies, it starts to suggest them.
_BENT = math.log(COPY_GAP) / 2
# Log lengths this close are tied, and chance ties up to this many.
_TIE, _FEW_TIES = 1e-6, 2
# Groups must be this many times as common as chance makes them, since real densities are not locally even.
EXCESS = 1.5
EVIDENCE = 10.0
"""Minus the log of the chance of so many groups of one size, at which they are taken for repeats."""
# Part of that is a margin for uneven densities, which a gap as wide as that of copies does not need.
_COPY_CREDIT = 6
# Minus the log of the number of such gaps that chance gives, over which one comes to be plainly no chance.
_PLAIN = (2, 6)
# Fewer groups than this are the data's clusters, unless they are copies.
_FEWEST_GROUPS = 16
# Repeats set a noise level for the other rows if they are this share of the rows at that level.
_TYPICAL = 0.1
# The most by which the radii of groups at one noise level differ.
_WIDER = 4


def gaps(lengths: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """``(batch, rows, m)`` log ratios across the gap after each m-th neighbour, and minus the log of their
    chances. Whatever d is, a spacing exceeds x times the mean of n others with chance ``(1 + x / n)^-n``.
    """
    # Outliers that lie together are far from the rest, yet no nearer to each other than rows usually are.
    usual = quantile(lengths[..., :WIDTH].nan_to_num(posinf=0.0).amax(-1), valid, 0.5).log()[..., None]
    parts = chunks(valid.shape[1], 8 * WIDTH * len(valid), lengths.device)
    widths, surprise = zip(*(_gaps(lengths[:, part], valid[:, part], usual) for part in parts), strict=True)
    return torch.cat(widths, 1), torch.cat(surprise, 1)


def _gaps(lengths: Tensor, valid: Tensor, usual: Tensor) -> tuple[Tensor, Tensor]:
    lengths = pad(lengths[..., :WIDTH].double(), (0, max(WIDTH - lengths.shape[-1], 0)), value=math.inf)
    ranks, logs = torch.arange(1, WIDTH, device=lengths.device), lengths.log()
    spacings, m = ranks * logs.diff(), MOST_REPEATS
    known = spacings.isfinite()
    spacings = spacings.where(known, 0)
    sums, counts = spacings.cumsum(-1), known.cumsum(-1)
    n_beyond = (counts[..., _BEYOND:] - counts[..., :m]).clamp_min(1)
    beyond = (sums[..., _BEYOND:] - sums[..., :m]) / n_beyond
    around = (sums[..., _NEXT : _NEXT + m] - spacings[..., :m]) / (ranks[:m] + _NEXT - 1)
    widths = (logs[..., 1 : m + 1].minimum(usual) - logs[..., :m]).where(known[..., :m] & valid[..., None], 0)
    # A curved manifold comes back near itself, so up to a point it may be a dimension thinner than beyond.
    excess = widths / beyond.maximum(around).clamp_min(1 / HIGHEST_DIMENSION) - widths.clamp_max(_BENT)
    # In discrete data a gap ends in a shell of tied points, which show no dimension.
    shell = (torch.searchsorted(logs, logs[..., 1 : m + 1] + _TIE) - ranks[:m]).clamp_min(1)
    excess = ranks[:m] * excess.clamp_min(0) * (shell <= _FEW_TIES)
    # Whatever lies further out, nothing is thinner than a line.
    return widths, (n_beyond * (excess / n_beyond).log1p()).maximum(ranks[:m] * (widths - shell.log()))


def pooled_evidence(surprise: Tensor, n_rows: Tensor, excess: float, size: Tensor | int = 1) -> Tensor:
    """How unlikely it is, as minus a log, that so many rows are at least about as surprising as each.

    ``surprise`` is ``(batch, rows, m)``, for groups of ``size`` rows; chance is taken to give ``excess``
    times what it should. This is Berk and Jones's statistic: many small gaps convince where one does not.
    """
    ordered, order = surprise.sort(1, descending=True)
    n_rows = n_rows[:, None, None].clamp_min(1)
    # Copies that no chance explains would otherwise vouch for every pair that chance does.
    plain = ((ordered - (excess * n_rows).log() - _PLAIN[0]) / (_PLAIN[1] - _PLAIN[0])).clamp(0, 1)
    aside = plain.cumsum(1) * (1 - plain)
    found = torch.arange(1, surprise.shape[1] + 1, device=surprise.device)[:, None] - aside
    log_ratio = ((found / (excess * (n_rows - aside).clamp_min(1))).log() + ordered).clamp_min(0)
    evidence = found / size * (log_ratio + (-log_ratio).expm1()) * (ordered > 0)
    return evidence.scatter(1, order, evidence.flip(1).cummax(1).values.flip(1))


def group_evidence(lengths: Tensor, indices: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """``(batch, rows, m)`` evidence that a row and its m nearest are repeats, and the log of their gap.

    Both are continuous in the points, and 0 unless all these rows have each other as their m nearest.
    """
    widths, surprise = gaps(lengths, valid)
    members = pad(indices[..., :MOST_REPEATS], (0, max(MOST_REPEATS - indices.shape[-1], 0)))
    generator = torch.Generator(indices.device).manual_seed(0)
    keys = torch.rand(indices.shape[1], generator=generator, device=indices.device, dtype=torch.float64)
    keys = (keys * 2**44).round()
    hashes = keys[:, None] + keys[members].cumsum(-1)
    own = torch.stack([widths, surprise, hashes, -hashes], -1)
    least, clouds = own.clone(), torch.arange(len(own), device=own.device)[:, None]
    for j in range(MOST_REPEATS):
        least[:, :, j:] = least[:, :, j:].minimum(own[clouds, members[..., j], j:])
    widths, surprise = (least[..., i] * (least[..., 2] == -least[..., 3]) for i in (0, 1))
    # Chance isolates most on a line: there a row is in such a group with chance (m + 1) / (1 + 2 gap^d)^m.
    m, n_rows = torch.arange(1, MOST_REPEATS + 1, device=own.device), valid.sum(1)
    isolation = m * (2 + (-surprise / m).exp()).log() - (m + 1).log()
    surprise = surprise + isolation * surprise.clamp_max(1)
    copies = (widths / _BENT - 1).clamp(0, 1)
    plausible = copies.where(n_rows[:, None, None] < _FEWEST_GROUPS * (m + 1), 1)
    evidence = pooled_evidence(surprise * plausible, n_rows, EXCESS, m + 1)
    return evidence + _COPY_CREDIT * copies, widths.clamp_min(0)


def repeated_rows(lengths: Tensor, indices: Tensor, valid: Tensor) -> Tensor:
    """Which of the ``(batch, rows)`` repeat an earlier one, from every row's `WIDTH` neighbours."""
    # A larger group may be two that lie side by side.
    found, smallest = (group_evidence(lengths, indices, valid)[0] >= EVIDENCE).max(-1)
    lengths, indices = lengths[..., :MOST_REPEATS], indices[..., :MOST_REPEATS]
    radii = lengths.gather(-1, smallest[..., None])[..., 0]
    # Much wider groups than the usual one wait for the next round, and for evidence of their own.
    found &= radii <= _WIDER * quantile(radii, found, 0.5)
    # Where rows are dense, groups overlap. Those that stand apart show how large and how wide they are.
    radius, nearest = quantile(radii, found, 0.9), lengths[..., 0]
    alike = valid & (nearest <= radius) & (_WIDER * nearest >= radius)
    alike &= (found.sum(1) >= _TYPICAL * alike.sum(1))[:, None]
    last = smallest.where(found, quantile(smallest, found, 0.9))
    inside = torch.arange(lengths.shape[-1], device=lengths.device) <= last[..., None]
    inside &= found[..., None] | alike[..., None] & (lengths <= radius[..., None])
    return (inside & (indices < torch.arange(indices.shape[1], device=indices.device)[:, None])).any(-1)
