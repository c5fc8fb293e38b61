"""The same point: rows that are equal, or differ by no more than rounding."""

import numpy as np
import torch
from torch import Tensor

from torchid.memory import chunks
from torchid.numerics import as_words, take_rows
from torchid.sparse import row_keys

_GLANCE_ROWS, _GLANCE_COLUMNS = 2**15, 8
# Lengths this many times shorter than the next are rounding. On a plane chance gives one in a million.
COPY_GAP = 1e3


def count_copies(lengths: Tensor) -> Tensor:
    """How many of a query's ascending ``(..., k)`` lengths lead to itself or its copies: ``(...)``."""
    farther = lengths.nan_to_num(posinf=0.0).roll(-1, -1)
    copies = (COPY_GAP * lengths <= farther) | (lengths == 0)
    return (copies * torch.arange(1, lengths.shape[-1] + 1, device=lengths.device)).amax(-1)


def worth_hashing(points: Tensor) -> bool:
    """Whether to look for equal rows before a search: if it is large, or a few columns show some."""
    points = row_keys(points)
    if points.shape[1] > _GLANCE_ROWS or not points.is_cpu:
        return points.shape[1] > _GLANCE_ROWS
    sums = points[..., :: max(1, points.shape[2] // _GLANCE_COLUMNS)].sum(-1, dtype=torch.float64)
    return not np.diff(np.sort(sums.numpy())).all()


def identical_rows(points: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """For ``(batch, points, features)``: each row's first copy, and how many copies precede it.

    Masked rows equal no other. Rows are grouped by a hash and then compared, so a collision can hide a copy
    but never invent one.
    """
    points = row_keys(points)
    n_clouds, n_points, n_features = points.shape
    device = points.device
    parts = chunks(n_points, 32 * n_clouds * n_features, device)
    generator = torch.Generator(device).manual_seed(0)
    weights = torch.randint(2**62, (2 * n_features,), generator=generator, device=device)
    hashes = torch.empty(n_clouds, n_points, dtype=torch.int64, device=device)
    for rows in parts:
        # Adding 0 turns -0.0 into 0.0.
        block = points[:, rows] + 0 if points.is_floating_point() else points[:, rows]
        words = as_words(block).view(*hashes[:, rows].shape, -1)
        hashes[:, rows] = (words * weights[: words.shape[-1]]).sum(-1)
    position = torch.arange(n_points, device=device).expand(n_clouds, -1)
    if mask is not None:
        hashes = hashes.where(mask.to(device), position)

    hashes, order = hashes.sort(dim=1, stable=True)
    repeats = torch.zeros_like(hashes, dtype=torch.bool)
    repeats[:, 1:] = hashes[:, 1:] == hashes[:, :-1]
    if bool(repeats.any()):
        previous = order.roll(1, 1)
        for rows in parts:
            repeats[:, rows] &= (
                take_rows(points, order[:, rows]) == take_rows(points, previous[:, rows])
            ).all(-1)
        if mask is not None:
            present = mask.to(device).gather(1, order)
            repeats &= present & present.roll(1, 1)
    start = position.masked_fill(repeats, 0).cummax(1).values
    first = torch.empty_like(order).scatter_(1, order, order.gather(1, start))
    return first, torch.empty_like(order).scatter_(1, order, position - start)
