"""Placing the points in float32, choosing between the tree and the scan, and the floors of both."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchid.memory import chunks, empty_like
from torchid.neighbors.backends.proposal import Proposal, Proposer
from torchid.neighbors.compiled.projection import EPS, Projected, plan_screen
from torchid.neighbors.compiled.searches import BoxTree, IntegerScan, leaf_order
from torchid.neighbors.space import Space
from torchid.numerics import median

# Up to the first number of features, the tree takes them as they are. Past the second it would lose to the
# scan on any data.
_FEW_FEATURES, _WIDEST_TREE = 8, 64
# Coordinates are scaled up to 2^20, and far queries pulled in to 2^40, so that their squares stay in float32.
_EXPONENT, _BOX = 20, 2.0**40
_CENTRE_SAMPLE = 64


class Compiled(Proposer):
    """Measures in float32 the pairs that pass a screen, so that its floors are tight on any data.

    The first search decides between the tree and the scan, by counting the tree's work for a few queries.
    """

    reusable = True

    def __init__(self, points: Tensor, space: Space) -> None:
        self._points, self._space = points, space
        unrolled = space.unroll(points)[0]
        largest = max(abs(float(end)) for end in unrolled.aminmax())
        self._scale = min(
            2.0 ** (_EXPONENT - math.frexp(largest)[1]),
            2.0 ** (math.frexp(torch.finfo(unrolled.dtype).max)[1] - 1),
        )
        self._shift = median(unrolled[:: -(-len(unrolled) // _CENTRE_SAMPLE)], 0) * -self._scale
        self._placed = self._place(unrolled)
        self._search: BoxTree | IntegerScan | None = None

    def __str__(self) -> str:
        return str(self._search)

    def _place(self, rows: Tensor) -> Tensor:
        placed = empty_like(rows, rows.shape, torch.float32)
        for part in chunks(len(rows), 8 * rows.shape[1], rows.device):
            torch.add(self._shift, rows[part], alpha=self._scale, out=placed[part])
        return placed

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        own = queries is self._points
        self._search = search = self._search or self._cheaper(count, None if own else queries.shape[1])
        # The points' own search is one piece, since each product serves two of them.
        n_queries = queries.shape[1]
        for rows in (
            [slice(0, n_queries)] if own else chunks(n_queries, 32 * count, queries.device, least=n_queries)
        ):
            asking = None if own else self._place(self._space.unroll(queries[0, rows])).clamp_(-_BOX, _BOX)
            indices, worst = search(asking, count - own)
            floor = self._floor(worst, self._placed if asking is None else asking)
            for part in chunks(len(floor), 8 * count, floor.device):
                named = slice(rows.start + part.start, rows.start + part.stop)
                yield Proposal(named, indices[None, part], floor[None, part], clean=own)

    def _floor(self, worst: Tensor, rows: Tensor) -> Tensor:
        """The least true length that the kernels could have measured as ``worst`` from these placed rows."""
        order = self._space.order
        # The sum errs, placing the rows rounded them, and tiny squares underflow.
        floor = (worst if order == 1 else worst.sqrt_()).mul_(1 - (rows.shape[1] + 8) * EPS / order)
        floor.sub_(torch.linalg.vector_norm(rows, order, dim=1), alpha=2.1 * EPS).sub_(1e-18)
        return floor.double().div_(self._scale).sub_(self._space.unrolling_error).clamp_min_(0)

    def _cheaper(self, count: int, n_queries: int | None) -> BoxTree | IntegerScan:
        (n_points, n_features), manhattan = self._placed.shape, self._space.order == 1
        if manhattan or n_features <= _FEW_FEATURES:
            return BoxTree(Projected.of(self._placed, None), manhattan)
        pairs_per_query = n_points if n_queries else n_points / 2
        plan = plan_screen(self._placed, count, pairs_per_query * (n_queries or n_points))
        points = Projected.of(self._placed, plan.axes)
        # In the order of a tree's leaves, near points meet early and blocks of pairs are ruled out together.
        if (plan.tree_width or n_features) > _WIDEST_TREE:
            order = leaf_order(points.scores[:, :16].contiguous())
        else:
            tree = BoxTree(points.narrowed(plan.tree_width), manhattan)
            if tree.cost(count) < pairs_per_query * plan.scan_cost:
                return tree
            order = tree.order
        return IntegerScan(points.narrowed(max(plan.stages, default=0)), order, plan.stages or [n_features])
