"""The scan that never writes the whole matrix of scores."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor

from torchid.neighbors.backends.rounding import Products
from torchid.neighbors.backends.scanning import torch_scan
from torchid.neighbors.select import smallest

# These tiles take under 64 KB of shared memory, which every card from compute capability 8.0 has.
SWEEP = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 32, "num_warps": 8, "num_stages": 3, "enable_fp_fusion": True}
RESCORE = {"COLUMNS": SWEEP["COLUMNS"], "MEMBERS": 64, "DEPTH": 64, "num_warps": 4, "enable_fp_fusion": True}
LEAST_BLOCK, _LARGEST_BLOCK = 4, 64
# The most programs that CUDA allows along a grid's later axes.
_MOST_PROGRAMS = 65_535


def block_size(n_columns: int, width: int, count: int) -> int:
    """The columns in a block at which storing the minima moves as many bytes as rescoring the best blocks."""
    return min(max(round(math.sqrt(4 * n_columns / (width * count))), LEAST_BLOCK), _LARGEST_BLOCK)


def fused_scan(queries: Tensor, points: Tensor, count: int, product: Products) -> tuple[Tensor, Tensor]:
    """A `Scan` of float16 tables that stores only each block's least score, then rescores the best blocks."""
    from torchid.neighbors.fused import kernels

    (n_clouds, n_rows, width), n_columns = queries.shape, points.shape[1]
    size = block_size(n_columns, width, count)
    # Rescoring a quarter of the table would save nothing.
    if 4 * count * size > n_columns or max(n_clouds, count) > _MOST_PROGRAMS or not n_rows:
        return torch_scan(queries, points, count, product)
    queries, n_sweeps = queries.contiguous(), -(-n_columns // (size * SWEEP["COLUMNS"]))
    shapes = n_rows, n_columns, points.stride(0) // width, width // 8, size
    minima = queries.new_empty(n_clouds, n_rows, n_sweeps * SWEEP["COLUMNS"], dtype=torch.float32)
    scores = minima.new_empty(n_clouds, n_rows, count * size)
    members = torch.empty_like(scores, dtype=torch.int64)
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(points.device) if points.is_cuda else nullcontext():
        grid = -(-n_rows // SWEEP["ROWS"]), n_sweeps, n_clouds
        kernels.block_minima[grid](queries, points, minima, *shapes, **SWEEP)
        least, chosen = smallest(minima, count)
        grid = n_clouds * n_rows, -(-count * size // RESCORE["MEMBERS"]), 1
        kernels.member_scores[grid](
            queries, points, chosen.contiguous(), scores, members, *shapes, count, **RESCORE
        )
    best, places = smallest(scores, count)
    # The two kernels round differently, and the last score must also hold for the blocks that were left out.
    return torch.minimum(best, least[..., -1:]), members.gather(-1, places)
