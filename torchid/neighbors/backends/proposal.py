"""What every back end promises, and those that need no matrix product."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchid.memory import budget, chunks
from torchid.neighbors.select import smallest
from torchid.neighbors.space import Space


class Proposal(NamedTuple):
    """``(batch, rows, count - 1)`` candidates for some queries, and ``(batch, rows)`` a floor.

    No point but the candidates is nearer than the floor. An index past the last point, or masked, is padding.
    A ``clean`` proposal holds neither padding nor the query itself, and so has one candidate less.
    """

    rows: Tensor | slice
    indices: Tensor
    floor: Tensor
    clean: bool = False


class Proposer(ABC):
    """A back end, bound to its points. Its ``str`` says how it searched."""

    reusable = False
    """Whether it holds work that later searches of these points need not repeat."""

    @abstractmethod
    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        """The best ``count`` of at least as many points, the last of which gives the floor.

        A back end that skips points aims to certify the first ``needed``.
        """


class Everything(Proposer):
    """Proposes all the points, which are no more than the candidates."""

    def __init__(self, points: Tensor, k: int) -> None:
        self._indices = torch.arange(max(points.shape[1], k), device=points.device)

    def __str__(self) -> str:
        return "every point"

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        for rows in chunks(queries.shape[1], 32 * len(queries) * len(self._indices), queries.device):
            floor = torch.full_like(queries[:, rows, 0], torch.inf)
            yield Proposal(rows, self._indices.expand(*floor.shape, -1), floor)


class Direct(Proposer):
    """Measures every pair from its differences: slow, but for any metric and free of cancellation."""

    def __init__(self, points: Tensor, mask: Tensor | None, space: Space) -> None:
        self._mask, self._space = mask, space
        self._points = points.double() if space.order == 2 and space.metric != "precomputed" else points

    def __str__(self) -> str:
        return "every pair, measured directly"

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        n_clouds, n_points, n_features = self._points.shape
        pair_bytes = self._space.pair_bytes(n_features)
        slack = 1 - (n_features + 4) * torch.finfo(self._points.dtype).eps
        for rows in chunks(queries.shape[1], n_clouds * n_points * pair_bytes, queries.device):
            lengths = self._space.all_lengths(queries[:, rows].to(self._points.dtype), self._points)
            if self._mask is not None:
                lengths = lengths.masked_fill(~self._mask[:, None], torch.inf)
            lengths, indices = smallest(lengths, count)
            yield Proposal(rows, indices[..., :-1], lengths[..., -1] * slack)


class SciPyTree(Proposer):
    """A float64 k-d tree over one cloud of few features, on the CPU."""

    reusable = True

    def __init__(self, points: Tensor, space: Space) -> None:
        from scipy.spatial import cKDTree

        self._points, self._space = points, space
        self._box = None if space.period is None else np.nan_to_num(space.period, posinf=0.0)
        self._tree = cKDTree(
            self._boxed(points[0].numpy()), balanced_tree=False, leafsize=24, boxsize=self._box
        )
        # Wrapping a negative coordinate into the box rounds it.
        self._slack = 0.0 if self._box is None else 4 * np.finfo(float).eps * float(self._box.sum())

    def __str__(self) -> str:
        return "SciPy's k-d tree"

    def _boxed(self, points: np.ndarray) -> np.ndarray:
        values = points.astype(np.float64)
        if self._box is not None:
            # The second pass folds a value that the first rounded up to the period itself.
            for _ in range(2):
                np.remainder(values, self._box, out=values, where=self._box > 0)
        return values

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        # Queries in the tree's own order share its cached nodes.
        order = self._tree.indices.copy() if queries is self._points else np.arange(queries.shape[1])
        # After any large operation torch's idle threads spin on the cores that the tree's need. So the chunks
        # are few, and NumPy prepares them.
        step = max(1, min(budget(queries.device), 2**28) // (128 * count))
        for rows in np.split(order, range(step, len(order), step)):
            workers = torch.get_num_threads() if len(rows) * count > 4096 else 1
            asking = self._boxed(queries[0].numpy().take(rows, 0))
            found = self._tree.query(asking, count, p=self._space.order, workers=workers)
            lengths, indices = (torch.from_numpy(values)[None] for values in found)
            yield Proposal(
                torch.from_numpy(rows), indices[..., :-1], lengths[..., -1] * (1 - 1e-14) - self._slack
            )
