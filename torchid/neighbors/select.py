"""The smallest few of each row, much faster than a plain top-k."""

import math

import numpy as np
import torch
from torch import Tensor

COLUMN_MULTIPLE = 64
"""Products and `smallest` are fastest on rows whose length is a multiple of this."""

# The CPU compares integers several times faster, and floats that aren't negative sort like their bits.
_BITS = {torch.bfloat16: torch.int16, torch.float32: torch.int32}
_DOUBLED = {torch.int16: torch.int32, torch.int32: torch.int64}


def smallest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The ``count`` smallest of each row, ascending, and their columns. Negative scores come in any order."""
    keys = scores.view(_BITS[scores.dtype]) if scores.is_cpu and scores.dtype in _BITS else scores
    n_columns = scores.shape[-1]
    size = min(COLUMN_MULTIPLE, 2 ** int(math.log2(max(1, n_columns / count)) / 2))
    if size < 4:
        keys, columns = _top(keys, count)
        return keys.view(scores.dtype), columns
    # The best columns lie in the blocks with the best minima, and a minimum is far cheaper than a top-k.
    n_blocks, n_left = divmod(n_columns, size)
    blocks = keys[..., : n_columns - n_left].unflatten(-1, (size, n_blocks))
    chosen = _top(blocks.amin(-2), count, ordered=False)[1]
    starts = torch.arange(0, n_columns - n_left, n_blocks, device=keys.device)
    columns = (starts[:, None] + chosen.unsqueeze(-2)).flatten(-2)
    if n_left:
        left = torch.arange(n_columns - n_left, n_columns, device=keys.device)
        columns = torch.cat([columns, left.expand(*chosen.shape[:-1], -1)], -1)
    keys, places = _top(keys.gather(-1, columns), count)
    return keys.view(scores.dtype), columns.gather(-1, places)


def earliest(scores: Tensor, count: int) -> Tensor:
    """`first_columns`, quicker on long rows."""
    size = math.gcd(scores.shape[-1], COLUMN_MULTIPLE // 2)
    if scores.shape[-1] < 4 * size * count:
        return first_columns(scores, count)
    # Blocks of adjacent columns, unlike those of `smallest`, tie in the order of their members.
    blocks = scores.unflatten(-1, (-1, size))
    chosen = first_columns(blocks.amin(-1), count).sort(-1).values
    places = first_columns(
        blocks.gather(-2, chosen[..., None].expand(*chosen.shape, size)).flatten(-2), count
    )
    return chosen.gather(-1, places // size) * size + places % size


def first_columns(keys: Tensor, count: int) -> Tensor:
    """The columns of the ``count`` smallest of each row, by key and then by column. None is negative."""
    if keys.is_cpu and keys.dtype == torch.float32:
        return _top(keys.view(torch.int32), count)[1]
    # The column takes the place of a float64's last bits.
    low = 2 ** keys.shape[-1].bit_length() - 1
    packed = (keys.double().view(torch.int64) & ~low).bitwise_or_(
        torch.arange(keys.shape[-1], device=keys.device)
    )
    return packed.topk(count, largest=False).indices


def _top(keys: Tensor, count: int, ordered: bool = True) -> tuple[Tensor, Tensor]:
    n_bits = 8 * keys.itemsize
    if keys.device.type != "cpu" or keys.dtype not in _DOUBLED or keys.shape[-1] > 2**n_bits:
        return keys.topk(count, largest=False, sorted=ordered)
    # NumPy sorts integers with vector instructions, so each key carries its column in its low bits.
    packed = keys.to(_DOUBLED[keys.dtype], memory_format=torch.contiguous_format).bitwise_left_shift_(n_bits)
    packed = _first(packed, count)
    return (packed >> n_bits).to(keys.dtype), (packed & (2**n_bits - 1)).long()


def smallest_coarsely(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`smallest` of short float32 rows on the CPU, which it overwrites. Scores are rounded towards 0."""
    low = 2 ** (scores.shape[-1] - 1).bit_length() - 1
    packed = _first(scores.view(torch.int32).bitwise_and_(~low), count)
    return (packed & ~low).view(torch.float32), (packed & low).long()


def _first(keys: Tensor, count: int) -> Tensor:
    """The first ``count`` of each row, in order, after putting each key's column in its empty low bits."""
    array = keys.bitwise_or_(torch.arange(keys.shape[-1], dtype=keys.dtype, device="cpu")).numpy()
    if array.shape[-1] > max(512, 2 * count) or (array.shape[-1] > 256 and keys.itemsize == 8):
        array.partition(count - 1)
        array = array[..., :count]
    array.sort()
    return keys[..., :count]


def keep_nearest(lengths: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The first ``k`` of each row by length, then by index."""
    if not lengths.numel() or lengths.shape[-1] == 1 or (lengths.is_cpu and float(lengths.diff().min()) > 0):
        return lengths[..., :k], indices[..., :k]
    if lengths.dtype == torch.float32:
        packed = torch.add(indices, lengths.view(torch.int32), alpha=2**32).contiguous()
        packed = (torch.from_numpy(np.sort(packed.numpy())) if packed.is_cpu else packed.sort().values)[
            ..., :k
        ]
        return packed.view(torch.float32)[..., 1::2], packed & (2**32 - 1)
    if lengths.is_cpu:
        # The index takes the place of a float64's last bits, which seldom decide the order.
        low = 2 ** int(indices.max()).bit_length() - 1
        order = torch.from_numpy((lengths.view(torch.int64) & ~low).bitwise_or_(indices).numpy().argsort())
        lengths, indices = lengths.gather(-1, order), indices.gather(-1, order)
        if float(lengths.diff().nan_to_num_(0.0).min()) < 0:
            rows = (lengths[..., 1:] < lengths[..., :-1]).any(-1).nonzero(as_tuple=True)
            lengths[rows], indices[rows] = _in_order(lengths[rows], indices[rows])
    else:
        lengths, indices = _in_order(lengths, indices)
    return lengths[..., :k], indices[..., :k]


def _in_order(lengths: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    indices, order = indices.sort(-1)
    lengths, order = lengths.gather(-1, order).sort(dim=-1, stable=True)
    return lengths, indices.gather(-1, order)
