"""Small descriptions of a cloud: its principal axes, and cells that stand in for its points.

Both come from weighted sums and the values of the rows. So they don't depend on the order of the rows, on
how ranks share them, or on whether a row is repeated or weighted, and they turn and scale with the data.
"""

import math

import torch
from torch import Tensor

from torchid.distributed import gather_rows, total
from torchid.elastic.assignment import closeness, dual
from torchid.elastic.cloud import Rows
from torchid.memory import chunks

_DENSE_FEATURES = 400
_PASSES, _SPARE_AXES = 10, 5
_NEIGHBORHOOD_SHARE = 0.05


def principal_axes(cloud: Rows, n_axes: int) -> tuple[Tensor, Tensor]:
    """Unit ``(axes, features)`` directions, each towards the heavier tail, and their standard deviations.

    Gaps count as the mean. Axes beyond the number of features are zero.
    """
    size = cloud.n_features

    def moment(factor: slice | Tensor) -> Tensor:
        """The mean of x times some columns of the wide row, or times its product with some vectors."""
        columns = factor.stop - factor.start if isinstance(factor, slice) else factor.shape[1]
        result = torch.zeros(size, columns, dtype=torch.float64, device=cloud.device)
        for rows, weights in cloud.blocks():
            right = rows[:, factor] if isinstance(factor, slice) else rows[:, :size] @ factor
            result += rows[:, :size].mT @ (right if weights is None else right * weights)
        return (total(result, cloud.group) / cloud.mass).cpu()

    if size <= max(_DENSE_FEATURES, _PASSES * (n_axes + _SPARE_AXES)):
        covariance, skew = moment(slice(0, size + 1)).split(size, 1)
        variances, vectors = torch.linalg.eigh(covariance)
    else:
        # Block Lanczos: a fixed, small number of passes, from a fixed start.
        width = n_axes + _SPARE_AXES
        images: list[Tensor] = []
        basis = torch.linalg.qr(torch.arange(1, size * width + 1).double().square().sin().view(size, width))[
            0
        ]
        for step in range(_PASSES):
            if step:
                fresh = torch.linalg.qr(torch.cat([basis, images[-1]], 1))[0][:, -width:]
                basis = torch.cat([basis, fresh], 1)
            images.append(moment(basis[:, -width:].to(cloud.device)))
        variances, vectors = torch.linalg.eigh(basis.mT @ torch.cat(images, 1))
        vectors = basis @ vectors
        skew = moment(slice(size, size + 1))
    variances, axes = variances.flip(0)[:n_axes], vectors.mT.flip(0)[:n_axes]
    # Symmetric data have no heavier tail: a fixed direction then settles the sign.
    axes = axes * torch.where(axes @ (skew + 1e-9 * torch.arange(1.0, size + 1).sqrt()[:, None]) < 0, -1, 1)
    spare = n_axes - len(axes)
    pad = torch.nn.functional.pad
    spreads = pad(variances.clamp(min=0).sqrt(), (0, spare))
    return pad(axes, (0, 0, 0, spare)).to(cloud.device), spreads.to(cloud.device)


def summarize(cloud: Rows, axes: Tensor, n_cells: int) -> Rows:
    """At most ``n_cells`` weighted mean rows, the same on every rank: the Voronoi cells of a sample of rows.

    The energy on the cells is the energy on the points if each cell's points share an owner. The sample is
    the distinct rows of least hash, a hash of the distance to a landmark that the principal ``axes`` place.
    """
    size = cloud.n_features
    landmark = dual((axes.mT @ (torch.arange(len(axes)).to(axes) + math.e).rsqrt())[None], cloud.width)[0]
    seeds = axes.new_zeros(0, size + 1)
    for rows, weights in cloud.blocks():
        rows = rows if weights is None else rows[weights[:, 0] > 0]
        hashes = (rows @ landmark * (math.pi * 2**14)).remainder(1.0)
        least = _least_distinct(hashes, n_cells)
        seeds = torch.cat([seeds, torch.column_stack([hashes[least], rows[least, :size]])])
        seeds = seeds[_least_distinct(seeds[:, 0], n_cells)]
    seeds = gather_rows(seeds, cloud.group)
    sums = cloud.sums(seeds[_least_distinct(seeds[:, 0], n_cells), 1:])
    sums = sums[sums[:, size + 1] > 0]
    masses = sums[:, size + 1, None]
    return Rows(sums / masses, masses, size)


def _least_distinct(values: Tensor, count: int) -> Tensor:
    """The positions of the ``count`` least values that differ by more than rounding."""
    ordered, order = values.sort()
    return order[ordered.diff(prepend=ordered[:1] - 1) > 1e-9][:count]


def neighborhood_radii(cells: Rows) -> Tensor:
    """For each cell, the radius of the ball about it that holds a twentieth of the other cells' weight."""
    assert cells.weights is not None
    rows, weights = cells.take(slice(None)), cells.weights[:, 0]
    radii = []
    for part in chunks(len(rows), 40 * len(rows), rows.device):
        squared, order = closeness(rows, rows[part, : cells.n_features]).neg_().sort(1)
        held = weights[order[:, 1:]].cumsum(1)
        rank = (held < (_NEIGHBORHOOD_SHARE + 1e-9) * held[:, -1:]).sum(1, keepdim=True) + 1
        radii.append(squared.gather(1, rank.clamp(max=len(rows) - 1))[:, 0].clamp(min=0).sqrt())
    return torch.cat(radii)


def automatic_radius(cells: Rows) -> float:
    """A trimming radius: the weighted median of the `neighborhood_radii`."""
    assert cells.weights is not None
    radii, order = neighborhood_radii(cells).sort()
    return float(radii[(cells.weights[order, 0].cumsum(0) < 0.5 - 1e-9).sum()])
