"""The back end for whole numbers, such as counts and one-hot codes, whose products are exact.

Every other back end must refine all the points of a tie to find the first of them. This one ranks them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchid.memory import budget, chunks
from torchid.neighbors.backends.proposal import Proposal, Proposer
from torchid.neighbors.backends.rounding import Products
from torchid.neighbors.select import COLUMN_MULTIPLE, earliest
from torchid.neighbors.space import Space

# Up to this squared norm float32 holds every sum, and gives distinct squares distinct roots.
_MAX_SQUARE = 2**20
_FAR = 2.0**100


@dataclass(frozen=True)
class Coding:
    """Turns prepared rows into whole numbers whose squared distances, or angles, rank them as ``space`` does.

    For the Manhattan and Hamming metrics, each of ``levels`` gets a column of its own. No product of two
    coded rows exceeds ``largest``.
    """

    space: Space
    levels: Tensor | None
    largest: float

    @classmethod
    def of(cls, points: Tensor, queries: Tensor, space: Space, max_levels: int) -> "Coding | None":
        """The coding of these rows, if they are small whole numbers with few enough levels to code."""
        both = [points] if queries is points else [points, queries]
        plain = cls(space, None, math.inf)
        if space.period is not None or space.metric == "precomputed":
            return None
        if space.order == 0:
            # Any few values will do. Of two, one code is enough.
            if len(points[:, :16].unique()) > max_levels:
                return None
            levels = torch.cat([rows.unique() for rows in both]).unique()
            return cls._with_levels(space, levels[len(levels) == 2 :], both, max_levels)
        if any(plain._largest_square(rows[:, :4]) > _MAX_SQUARE for rows in both):
            return None
        if (largest := max(map(plain._largest_square, both))) > _MAX_SQUARE:
            return None
        if space.order == 2:
            return cls(space, None, largest)
        low, high = min(int(rows.min()) for rows in both), max(int(rows.max()) for rows in both)
        levels = torch.arange(min(low + 1, high), high + 1, device=points.device)
        return cls._with_levels(space, levels, both, max_levels - 1)

    @classmethod
    def _with_levels(cls, space: Space, levels: Tensor, both: list[Tensor], most: int) -> "Coding | None":
        if len(levels) > most or 16 * both[0].numel() * len(levels) > budget(levels.device):
            return None
        largest = max(map(cls(space, levels, math.inf)._largest_square, both))
        return cls(space, levels, largest) if largest <= _MAX_SQUARE else None

    def _unrounded(self, rows: Tensor) -> Tensor:
        if self.levels is not None:
            codes = (
                rows[..., None] >= self.levels if self.space.order == 1 else rows[..., None] == self.levels
            )
            return codes.flatten(-2).float()
        if self.space.metric == "cosine":
            # A row of length 1 regains its scale from its least entry other than 0.
            return rows / rows.abs().masked_fill_(rows == 0, 1).amin(-1, keepdim=True)
        return rows

    def _largest_square(self, points: Tensor) -> float:
        """The largest squared norm of a coded row; inf unless the codes are whole."""
        largest, slack = 0.0, 1e-12 if self.space.metric == "cosine" else 0
        for rows in self.parts(points):
            values = self._unrounded(points[:, rows])
            if float(values.round().sub_(values).abs_().max()) > slack:
                return math.inf
            largest = max(largest, round(float(values.square().sum(-1).max().clamp_max(_FAR))))
        return largest

    def parts(self, points: Tensor) -> list[slice]:
        """Chunks of rows that can be coded at once."""
        n_columns = points.shape[2] * (1 if self.levels is None else len(self.levels))
        return chunks(points.shape[1], 16 * len(points) * n_columns, points.device)

    def __call__(self, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The codes in ``dtype``, and their ``(batch, rows, 1)`` squared norms."""
        codes = self._unrounded(rows).round().float()
        return codes.to(dtype), codes.square().sum(-1, keepdim=True)


class IntegerProposer(Proposer):
    """Proposes the nearest points themselves, in order. Products in ``dtype`` must be exact."""

    def __init__(self, points: Tensor, mask: Tensor | None, coding: Coding, dtype: torch.dtype) -> None:
        self._points, self._coding, self._product = points, coding, Products()
        padding = (0, 0, 0, COLUMN_MULTIPLE - points.shape[1] % COLUMN_MULTIPLE)
        self._table, self._squares = (
            torch.nn.functional.pad(torch.cat(parts, 1), padding)
            for parts in zip(*(coding(points[:, rows], dtype) for rows in coding.parts(points)), strict=True)
        )
        present = torch.ones_like(points[..., :1], dtype=torch.bool) if mask is None else mask[..., None]
        self._across = self._squares.where(torch.nn.functional.pad(present, padding), _FAR).mT

    def __str__(self) -> str:
        return f"a ranking of whole numbers in {self._table.dtype}"

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        n_clouds, n_columns, width = self._table.shape
        for rows in chunks(queries.shape[1], 8 * n_clouds * (n_columns + width), queries.device, least=256):
            if queries is self._points:
                asking, squares = self._table[:, rows], self._squares[:, rows]
            else:
                asking, squares = self._coding(queries[:, rows], self._table.dtype)
            products = self._product(asking, self._table)
            if self._coding.space.metric == "cosine":
                # This grows with the angle, and its one rounding gives equal angles equal keys.
                products = products.double()
                keys = (squares.double() * self._across.double()).addcmul_(products, products.abs(), value=-1)
                keys /= self._squares.mT.clamp_min(1).double()
            else:
                keys = products.float().mul_(-2).add_(self._across).add_(squares)
            yield Proposal(rows, earliest(keys, count - 1), torch.full_like(squares[..., 0], math.inf))
