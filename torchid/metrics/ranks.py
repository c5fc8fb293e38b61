"""The rank of given points among each point's neighbours, by counting in tiles instead of sorting."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchid.memory import chunk_rows, chunks
from torchid.neighbors import Space
from torchid.numerics import full_float32

# Squared distances from a product are tied within this many roundings of the two squared norms.
_ROUNDINGS = 16
# float32 will do while that band is at most this share of a squared distance, for all but this share of them.
_WIDEST_BAND, _COARSE_SHARE = 1e-3, 0.01
# Products of fewer multiplications than this take no time in float64.
_SMALL_WORK = 10**9

Tiles = Callable[[slice, slice], Tensor]


def product_type(points: Tensor, work: int) -> torch.dtype:
    """The dtype for ``work`` multiplications of these points."""
    fast = work > _SMALL_WORK and points.dtype != torch.float64 and full_float32(points.device)
    return torch.float32 if fast else torch.float64


def centred(points: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy about the mean, whose largest entry is 1 so that no product overflows."""
    shifted = points.to(dtype) - points[0].to(dtype)
    shifted -= shifted.mean(0)
    return shifted.div_(torch.stack(shifted.aminmax()).abs().max().clamp_min(torch.finfo(dtype).tiny))


def mean_ranks(points: Tensor, space: Space, targets: Tensor) -> Tensor:
    """For each column of ``(points, columns)`` row numbers, their mean rank as neighbours of the points.

    The nearest has rank 1, and tied neighbours share the mean of their ranks.
    """
    n_points, device = len(points), points.device
    dtype = product_type(points, n_points * points.numel())
    prepared = space.prepare(points, device)
    if space.is_flat:
        tiles, limits, bands = _by_products(centred(prepared, dtype), targets)
        if (
            dtype == torch.float32
            and ((bands > _WIDEST_BAND * limits) & (limits > 0)).float().mean() > _COARSE_SHARE
        ):
            tiles, limits, bands = _by_products(centred(prepared, torch.float64), targets)
    else:
        tiles, limits, bands = _by_differences(prepared.double(), space, targets)
    bounds = torch.stack([limits - bands, limits + bands]).mT.contiguous()
    side = math.isqrt(
        chunk_rows(max(limits.itemsize, 0 if space.is_flat else space.pair_bytes(points.shape[1])), device)
    )
    counts = torch.zeros(targets.shape[1], dtype=torch.float64, device=device)
    parts = [slice(start, start + side) for start in range(0, n_points, side)]
    for place, rows in enumerate(parts):
        for columns in parts[place:]:
            tile = tiles(rows, columns)
            if rows == columns:
                tile.diagonal().fill_(math.inf)
            else:
                counts += _count(tile, bounds[:, :, None, columns])
            counts += _count(tile, bounds[:, :, rows, None])
    return (counts / n_points + 1) / 2


def _count(tile: Tensor, bounds: Tensor) -> Tensor:
    """For each pair of bounds, the entries below the first plus those up to the second."""
    # Comparisons into floats, and sums of floats, are the ones that torch vectorises.
    flags = torch.empty_like(tile)
    sums = [
        torch.lt(tile, low, out=flags).sum(1) + torch.le(tile, high, out=flags).sum(1)
        for low, high in zip(*bounds, strict=True)
    ]
    return torch.stack(sums).sum(1, dtype=torch.float64)


def _by_products(points: Tensor, targets: Tensor) -> tuple[Tiles, Tensor, Tensor]:
    """Tiles of squared distances, those to the targets, and the bands within which others tie with them."""
    squares = points.square().sum(1)

    def tiles(rows: slice, columns: slice) -> Tensor:
        # In place, so that autocast leaves it alone.
        return (squares[rows, None] + squares[columns]).addmm_(points[rows], points[columns].T, alpha=-2)

    limits = torch.cat(
        [
            torch.linalg.vector_norm(points[targets[part]].sub_(points[part, None]), dim=2).square_()
            for part in chunks(len(points), points[0].nbytes * targets.shape[1], points.device)
        ]
    )
    return tiles, limits, _ROUNDINGS * torch.finfo(points.dtype).eps * (squares[:, None] + squares[targets])


def _by_differences(points: Tensor, space: Space, targets: Tensor) -> tuple[Tiles, Tensor, Tensor]:
    """The same for a metric that no product gives."""

    def tiles(rows: slice, columns: slice) -> Tensor:
        if space.metric == "precomputed":
            return points[rows, columns].clone()
        return space.all_lengths(points[None, rows], points[None, columns])[0]

    limits = space.lengths(points[None], points[None], targets[None])[0].double()
    return tiles, limits, _ROUNDINGS * points.shape[1] * torch.finfo(torch.float64).eps * limits
