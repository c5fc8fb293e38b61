"""What every back end promises, and those that need no matrix product."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchid.memory import budget, chunks
from torchid.neighbors.backends.screen import Frame
from torchid.neighbors.select import smallest
from torchid.neighbors.space import Space


class Proposal(NamedTuple):
    """Candidates for some of the queries, best first.

    ``indices`` and ``floors`` are ``(batch, rows, count)``. An index past the last point, or masked, is
    padding. No point but the first j candidates is nearer than ``floors[j]``.
    """

    rows: Tensor | slice
    indices: Tensor
    floors: Tensor


class Proposer(ABC):
    """A back end, bound to its points."""

    def spares(self, k: int) -> int:
        """How many candidates beyond ``k`` and the one that gives the floor its rounding calls for."""
        return 0

    @abstractmethod
    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        """``count`` candidates for each query, with floors that aim to certify the first ``needed``."""


class Direct(Proposer):
    """Measures every pair from its differences: slow, but for any metric and free of cancellation."""

    def __init__(self, points: Tensor, mask: Tensor | None, space: Space) -> None:
        self._mask, self._space = mask, space
        self._points = points.double() if space.order == 2 and space.metric != "precomputed" else points

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        n_clouds, n_points, n_features = self._points.shape
        pair_bytes = self._space.pair_bytes(n_features)
        slack = 1 - (n_features + 4) * torch.finfo(self._points.dtype).eps
        for rows in chunks(queries.shape[1], n_clouds * n_points * pair_bytes, queries.device):
            lengths = self._space.all_lengths(queries[:, rows].to(self._points.dtype), self._points)
            if self._mask is not None:
                lengths = lengths.masked_fill(~self._mask[:, None], math.inf)
            lengths, indices = smallest(torch.nn.functional.pad(lengths, (0, 1), value=math.inf), count)
            yield Proposal(rows, indices, lengths * slack)


def _present(points: Tensor, mask: Tensor | None) -> Tensor:
    """The unmasked rows of one cloud, then the index that stands for a missing hit."""
    kept = torch.arange(points.shape[1], device="cpu") if mask is None else mask[0].nonzero()[:, 0]
    return torch.nn.functional.pad(kept, (0, 1), value=points.shape[1])


class FaissManhattan(Proposer):
    """FAISS's flat search by Manhattan distance, over one cloud on the CPU."""

    def __init__(self, points: Tensor, mask: Tensor | None) -> None:
        self._points, self._mask, self._index = points, mask, _present(points, mask)

    def spares(self, k: int) -> int:
        return 1

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        import faiss

        frame = Frame.around(self._points, queries, self._mask)
        points = frame.place(self._points[:, self._index[:-1]])[0].numpy()
        eps = torch.finfo(torch.float32).eps
        for rows in chunks(queries.shape[1], 16 * count, queries.device):
            asking = frame.place(queries[:, rows])[0]
            lengths, found = map(torch.from_numpy, faiss.knn(asking.numpy(), points, count, faiss.METRIC_L1))
            # Placing the points rounds them, which the second term bounds.
            floors = lengths * (1 - (points.shape[1] + 4) * eps) - 4 * eps * asking.abs().sum(1, keepdim=True)
            yield Proposal(rows, self._index[found][None], (floors - 1e-30) / frame.scale)


class Tree(Proposer):
    """A k-d tree over one cloud of low dimension, on the CPU."""

    def __init__(self, points: Tensor, mask: Tensor | None, space: Space) -> None:
        from scipy.spatial import cKDTree

        self._points, self._space = points, space
        self._index = None if mask is None else _present(points, mask)
        self._box = None if space.period is None else np.nan_to_num(space.period, posinf=0.0)
        self._tree = cKDTree(
            self._boxed((points[0] if mask is None else points[mask]).numpy()),
            balanced_tree=False,
            leafsize=24,
            boxsize=self._box,
        )
        # Wrapping a negative coordinate into the box rounds it.
        self._slack = 0.0 if self._box is None else 4 * np.finfo(float).eps * float(self._box.sum())

    def _boxed(self, points: np.ndarray) -> np.ndarray:
        values = points.astype(np.float64)
        if self._box is not None:
            # The second pass folds a value that the first rounded up to the period itself.
            for _ in range(2):
                np.remainder(values, self._box, out=values, where=self._box > 0)
        return values

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        # Queries in the tree's own order share its cached nodes.
        own = queries is self._points and self._index is None
        order = self._tree.indices.copy() if own else np.arange(queries.shape[1])
        # After any large operation torch's idle threads spin on the cores that the tree's need. So the chunks
        # are few, and NumPy prepares them.
        step = max(1, min(budget(queries.device), 2**28) // (128 * count))
        for rows in np.split(order, range(step, len(order), step)):
            workers = torch.get_num_threads() if len(rows) * count > 4096 else 1
            asking = self._boxed(queries[0].numpy().take(rows, 0))
            found = self._tree.query(asking, count, p=self._space.order, workers=workers)
            lengths, indices = (torch.from_numpy(values)[None] for values in found)
            indices = indices if self._index is None else self._index[indices]
            yield Proposal(torch.from_numpy(rows), indices, lengths.mul_(1 - 1e-14).sub_(self._slack))
