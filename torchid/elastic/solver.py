"""The M step: given the owners, the nodes solve ``(L + diag(masses)) Y = sums``."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import reverse_cuthill_mckee
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular

from torchid.memory import check_memory

# Every node is tied to where it stands: barely, so that one without points or springs stays put, or firmly.
_FREE, _FIXED = 1e-11, 1e40
_BLOCK = 128
_TINY = 1e-300


@dataclass
class ElasticMatrix:
    """The springs' matrix L in block-tridiagonal form, with the nodes taken in ``order``.

    A small graph is one dense block, which may have batch axes. A grid of M nodes and bandwidth b costs
    ``M b^2`` to factorise instead of ``M^3``.
    """

    blocks: list[Tensor]
    below: list[Tensor] = field(default_factory=list)
    order: Tensor | None = None

    @classmethod
    def from_sparse(cls, matrix: scipy.sparse.csr_array, device: torch.device) -> "ElasticMatrix":
        size = matrix.shape[0]
        if size <= _BLOCK:
            return cls([torch.from_numpy(matrix.toarray()).to(device)])
        orders = [np.arange(size), reverse_cuthill_mckee(matrix, symmetric_mode=True).astype(np.int64)]
        widths = [np.abs(np.subtract(*np.argsort(o)[list(matrix.nonzero())])).max(initial=0) for o in orders]
        order, step = orders[int(np.argmin(widths))], max(_BLOCK // 2, int(min(widths)))
        check_memory(32 * size * step, f"Solving for {size:,} nodes", device)
        matrix = matrix[order][:, order]

        def block(row: int, column: int) -> Tensor:
            return torch.from_numpy(matrix[row : row + step, column : column + step].toarray()).to(device)

        starts = range(0, size, step)
        below = [block(start, start - step) for start in starts[1:]]
        return cls([block(start, start) for start in starts], below, torch.from_numpy(order).to(device))

    def factorize(self, diagonal: Tensor) -> Callable[[Tensor], Tensor]:
        """The solver of ``(L + diag(diagonal)) Y = B`` for ``(..., nodes, columns)`` B, by block Cholesky."""
        if self.order is None:
            factor = cholesky_ex(self.blocks[0] + diagonal.diag_embed())[0]
            return lambda b: solve_triangular(factor.mT, solve_triangular(factor, b, upper=False), upper=True)
        order, step = self.order, len(self.blocks[0])
        factors: list[Tensor] = []
        links: list[Tensor] = []
        for i, part in enumerate(diagonal[order].split(step)):
            pivot = self.blocks[i] + part.diag_embed()
            if i:
                links.append(solve_triangular(factors[-1], self.below[i - 1].mT, upper=False))
                pivot = pivot - links[-1].mT @ links[-1]
            factors.append(cholesky_ex(pivot)[0])

        def solve(b: Tensor) -> Tensor:
            parts = list(b[order].split(step))
            for i, factor in enumerate(factors):
                rest = parts[i] - links[i - 1].mT @ parts[i - 1] if i else parts[i]
                parts[i] = solve_triangular(factor, rest, upper=False)
            for i, factor in reversed(list(enumerate(factors))):
                rest = parts[i] - links[i] @ parts[i + 1] if i < len(links) else parts[i]
                parts[i] = solve_triangular(factor.mT, rest, upper=True)
            return torch.empty_like(b).index_copy_(0, order, torch.cat(parts))

        return solve


def anchors(n_nodes: int, n_fixed: int, modulus: float, device: torch.device) -> Tensor:
    """How firmly each node is tied in place, the fixed ones first, given the largest entry of L."""
    # The tie has to outweigh the rounding error of L, or else Cholesky fails for very stiff springs.
    ties = torch.full((n_nodes,), max(_FREE, 1e-14 * modulus), dtype=torch.float64, device=device)
    ties[:n_fixed] = _FIXED
    return ties


def best_nodes(
    matrix: ElasticMatrix, sums: Tensor, nodes: Tensor, anchor: Tensor, refinements: int
) -> Tensor:
    """The ``(..., nodes, features)`` positions of least energy, given ``(..., nodes, width)`` weighted sums.

    With missing values each feature has its own system. The gaps are filled from ``nodes``, and conjugate
    gradients, preconditioned by the shared system, lower the energy in ``refinements`` further steps.
    """
    n_features = nodes.shape[-1]
    masses = sums[..., n_features + 1]
    solve = matrix.factorize(masses + anchor)
    pull = torch.addcmul(sums[..., :n_features], anchor[..., None], nodes)
    if sums.shape[-1] == n_features + 2:
        return solve(pull)
    gaps = masses[..., None] - sums[..., n_features + 2 :]
    best = solve(pull + gaps * nodes)
    residual = gaps * (best - nodes)
    direction = image = torch.zeros_like(best)
    previous = torch.ones_like(best[..., :1, :])
    for _ in range(refinements):
        step = solve(residual)
        size = (residual * step).sum(-2, keepdim=True)
        keep, previous = size / previous, size.clamp(min=_TINY)
        # The shared matrix maps `step` to `residual`, so no product with L is needed.
        direction, image = step + keep * direction, residual - gaps * step + keep * image
        curvature = (direction * image).sum(-2, keepdim=True)
        length = torch.where(curvature > _TINY, size / curvature, 0.0)
        best, residual = best + length * direction, residual - length * image
    return best
