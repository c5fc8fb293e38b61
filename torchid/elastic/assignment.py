"""The E step: each point's owner, and the sums over each node's points.

Points are held as wide rows ``[x, |x|^2, 1]``. Where values are missing they are ``[x, |x|^2, 1, observed]``,
with 0 in the gaps of ``x``. One product with the nodes gives the squared distances, and one sum by owner
all that the energy and the M step need. A mean of wide rows is a wide row that stands for the whole group.
"""

import math

import torch
from torch import Tensor

from torchid.numerics import full_float32

# float32 products resolve squared distances down to about 1e-6 of the squared coordinates.
_FLOAT32_FLOOR = 1e-3
# The multiply-adds from which it pays, by whether they are on the CPU. Most cards take 32 or 64 times as long
# in float64, which beyond the second number outlasts the product's launch.
_FLOAT32_WORK = {True: 10**8, False: 10**6}
# CUDA adds the rows of one owner one after another; longer runs than this are split.
_RUN = 512


def widen(points: Tensor, missing: bool = False) -> Tensor:
    """``(points, features)`` as wide rows. NaN is a gap if ``missing``."""
    values = points.nan_to_num(0.0) if missing else points
    squared = torch.linalg.vector_norm(values, dim=-1, keepdim=True).square()
    parts = [values, squared, torch.ones_like(squared)]
    return torch.cat([*parts, (~points.isnan()).to(points.dtype)] if missing else parts, -1)


def dual(nodes: Tensor, width: int) -> Tensor:
    """The ``(..., nodes, width)`` rows whose product with a wide row is minus the squared distance."""
    squares = nodes * nodes
    norms = squares.sum(-1, keepdim=True)
    ones = torch.ones_like(norms)
    tail = [norms] if width == nodes.shape[-1] + 2 else [torch.zeros_like(norms), squares]
    return torch.cat([nodes * -2.0, ones, *tail], -1).neg_()


def closeness(rows: Tensor, nodes: Tensor) -> Tensor:
    """``(..., nodes, points)``: minus the squared distance from each node to each wide row."""
    return dual(nodes, rows.shape[-1]) @ rows.mT


def strongest(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The maximum of ``(..., nodes, points)`` scores over the nodes, and the first node that has it."""
    if scores.device.type != "cpu" or torch.compiler.is_compiling() or not scores.numel():
        return scores.max(-2)
    # Channels-last pooling is torch's only vectorised argmax on the CPU: several times faster than `max`.
    *batch, n_nodes, n_points = scores.shape
    image = scores.view(-1, n_nodes, 1, n_points).permute(0, 3, 1, 2)
    values, index = torch.nn.functional.max_pool2d_with_indices(image, (n_nodes, 1))
    return values.view(*batch, n_points), index.view(*batch, n_points)


def screening_type(device: torch.device, work: int, resolution: float) -> torch.dtype:
    """float32 where it is faster and can tell squared distances of relative size ``resolution`` apart."""
    on_cpu, convolutions = device.type == "cpu", torch.backends.mkldnn.conv  # type: ignore[attr-defined]
    if work <= _FLOAT32_WORK[on_cpu] or (on_cpu and convolutions.fp32_precision not in ("none", "ieee")):
        return torch.float64
    return torch.float32 if resolution > _FLOAT32_FLOOR and full_float32(device) else torch.float64


def product(duals: Tensor, rows: Tensor) -> Tensor:
    """``(nodes, points)`` products of `dual` rows with wide rows, in the `screening_type`."""
    if rows.dtype == torch.float64:
        return duals @ rows.mT
    with torch.autocast(rows.device.type, enabled=False):
        if not rows.is_cpu:
            return duals @ rows.mT
        # As a 1 x 1 convolution it goes to oneDNN, which is twice as fast as MKL on AMD processors. The
        # dilation changes no value, but keeps torch from handing it back to MKL on one thread.
        image, filters = duals[None, :, None].permute(0, 3, 1, 2), rows[:, None, None].permute(0, 3, 1, 2)
        return torch.nn.functional.conv2d(image, filters, dilation=2)[0, :, :, 0].mT.contiguous()


def assign(scores: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """Each point's closeness to its owner, and that owner; beyond ``radius`` it is the number of nodes."""
    near, owner = strongest(scores)
    if radius < math.inf:
        return near.clamp(min=-(radius**2)), owner.where(near > -(radius**2), scores.shape[-2])
    return near, owner


def sum_by_owner(rows: Tensor, owner: Tensor, n_owners: int) -> Tensor:
    """``(owners, width)`` sums of ``(points, width)`` rows, in an order that repeats on every device."""
    return add_by_owner(rows.new_zeros(n_owners, rows.shape[1]), rows, owner)


def add_by_owner(sums: Tensor, rows: Tensor, owner: Tensor) -> Tensor:
    """`sum_by_owner`, added in place to ``sums``."""
    if rows.device.type == "cpu":
        return sums.index_add_(0, owner, rows)
    (n_owners, width), n_rows = sums.shape, len(rows)
    lanes = n_rows // (_RUN * n_owners) + 1
    slots = owner + torch.arange(n_rows, device=rows.device) % lanes * n_owners
    parts = rows.new_zeros(lanes * n_owners, width).index_put_((slots,), rows, accumulate=True)
    return sums.add_(parts.view(lanes, n_owners, width).sum(0))


def data_energy(sums: Tensor, nodes: Tensor, radius: float) -> Tensor:
    """The energy's first term from ``(nodes + 1, width)`` sums, whose last row is the trimmed points'."""
    owned = -(sums[:-1] * dual(nodes, sums.shape[-1])).sum()
    return owned.clamp(min=0) + sums[-1, nodes.shape[-1] + 1] * (radius**2 if radius < math.inf else 0.0)
