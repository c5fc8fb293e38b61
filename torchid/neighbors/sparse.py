"""The exact search of sparse rows, and of a user's own graph of distances. Both run on the CPU."""

import functools
import math

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torchid.inputs import float_type
from torchid.memory import chunks
from torchid.neighbors.select import COLUMN_MULTIPLE, earliest, keep_nearest
from torchid.neighbors.space import Space, round_last_bits
from torchid.sparse import SparseRows, row_keys

# A column that this share of the rows use is quicker to multiply dense.
_DENSE_COLUMN = 0.1
# Below this share of a query's squared norm, float64 products leave a squared distance too few digits.
_CANCELLED = 1e-6
# With more non-zeros than this share, or fewer features than this, dense rows are quicker to search.
_DENSE_ROWS, _FEW_FEATURES = 0.05, 128
_FAR = 1e300
_HOST = torch.device("cpu")


def stays_sparse(points: SparseRows, space: Space) -> bool:
    """Whether `SparseIndex` takes these points, and beats a search of their dense shards."""
    wide = points.shape[-1] > _FEW_FEATURES and points.tocsr().nnz < _DENSE_ROWS * points.numel()
    return wide and space.is_flat and len(points) == 1


class SparseIndex:
    """One cloud of sparse rows, ranked by float64 products: through an inverted file for the rare columns.

    Nothing needs certifying, because pairs whose products cancel are measured from their differences.
    """

    def __init__(self, points: SparseRows, mask: Tensor | None, space: Space) -> None:
        self._source, self._space = points, space
        matrix = points.tocsr()
        self._unit = 2.0 ** math.frexp(float(np.abs(matrix.data.astype(np.float64)).max(initial=0)))[1] / 2
        self._points = self._prepared(matrix)
        n_points, n_features = matrix.shape
        common = np.bincount(matrix.indices, minlength=n_features) > _DENSE_COLUMN * n_points
        self._common, self._rare = np.flatnonzero(common), ~common
        self._origin = np.asarray(self._points[:, self._common].mean(0)) if common.any() else np.empty(0)
        self._parts = dense, rare, squares = self._split(self._points)
        self._postings = rare.T.tocsr()
        self._table = dense.new_zeros(n_points + -n_points % COLUMN_MULTIPLE, dense.shape[1] + 1)
        self._table[:n_points, :-1], self._table[:n_points, -1:] = -2 * dense, squares
        self._table[n_points:, -1] = _FAR
        if mask is not None:
            self._table[:n_points, -1].masked_fill_(~mask[0].cpu(), _FAR)

    def _prepared(self, matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        """In float64, and in a unit that keeps the squares finite; for cosine, of length 1."""
        values = matrix.data.astype(np.float64)
        if self._space.metric != "cosine":
            return _like(matrix, values / self._unit)
        sizes = np.diff(matrix.indptr)
        values /= np.repeat(_by_row(np.maximum, matrix, np.abs(values)), sizes).clip(1 / _FAR)
        return _like(
            matrix, values / np.repeat(np.sqrt(_by_row(np.add, matrix, values**2)), sizes).clip(1 / _FAR)
        )

    def _split(self, rows: scipy.sparse.csr_array) -> tuple[Tensor, scipy.sparse.csr_array, Tensor]:
        """The centred common columns, the rows without them, and the squared norms of both together."""
        dense, rare = torch.from_numpy(rows[:, self._common].toarray() - self._origin), rows.copy()
        rare.data *= self._rare[rare.indices]
        rare.eliminate_zeros()
        squares = dense.square().sum(1) + torch.from_numpy(_by_row(np.add, rare, rare.data**2))
        return dense, rare, squares[:, None]

    @functools.cached_property
    def _keys(self) -> Tensor:
        return row_keys(self._source).flatten()

    def nearest(self, queries: Tensor, k: int, own: Tensor) -> tuple[Tensor, Tensor]:
        """``(1, queries, k)`` lengths and indices, as `Index.nearest` gives them."""
        asking, (dense, rare, squares) = self._points, self._parts
        if queries is not self._source:
            asking = self._prepared(_as_csr(queries))
            dense, rare, squares = self._split(asking)
        dense, own, n_columns = (
            torch.nn.functional.pad(dense, (0, 1), value=1),
            own[0].cpu(),
            len(self._table),
        )
        lengths, indices = squares.new_full((len(own), k), math.inf), own.new_zeros(len(own), k)
        count, parts = min(k, self._points.shape[0]), chunks(len(own), 4 * n_columns, _HOST, least=32)
        tile = squares.new_empty(parts[0].stop if parts else 0, n_columns)
        for part in parts:
            scores, norms = tile[: part.stop - part.start], squares[part]
            self._rare_products(rare[part], scores.numpy())
            scores.addmm_(dense[part], self._table.T)
            excluded = (own[part] >= 0).nonzero()[:, 0]
            scores[excluded, own[part][excluded]] = _FAR
            found, named = _nearest(scores, norms, count)
            if (near := (found[:, 0].square() < _CANCELLED * norms[:, 0]).nonzero()[:, 0]).numel():
                redone = self._measured(
                    scores[near] + norms[near], norms[near], asking[part][near.numpy()], own[part][near]
                )
                found[near], named[near] = _nearest(redone, torch.zeros_like(norms[near]), count)
            lengths[part, :count], indices[part, :count] = found, named
        lengths = round_last_bits(lengths).masked_fill_(lengths > _FAR**0.49, math.inf)
        if self._space.metric != "cosine":
            lengths = (lengths * self._unit).to(float_type(self._source.dtype))
        return keep_nearest(lengths[None], indices[None].clamp_max_(self._points.shape[0] - 1), k)

    def _rare_products(self, rows: scipy.sparse.csr_array, out: np.ndarray) -> None:
        """``-2 rows @ points.T``. Each row lists its columns' postings, and `toarray` adds them up."""
        postings = self._postings[rows.indices]
        postings.data *= np.repeat(-2 * rows.data, np.diff(postings.indptr))
        scipy.sparse.csr_array(
            (postings.data, postings.indices, postings.indptr[rows.indptr]), out.shape
        ).toarray(out=out)

    def _measured(
        self, squares: Tensor, norms: Tensor, queries: scipy.sparse.csr_array, own: Tensor
    ) -> Tensor:
        """The queries' squared distances, with those that cancelled taken from the differences instead."""
        pairs = (squares < 2 * _CANCELLED * norms).nonzero()
        # Of a query that is one of the points, the exact copies are known.
        copies = (self._keys[own[pairs[:, 0]]] == self._keys[pairs[:, 1]]) & (own[pairs[:, 0]] >= 0)
        squares[pairs[copies].unbind(1)], pairs = 0, pairs[~copies]
        for part in chunks(len(pairs), 64 * (1 + queries.nnz // len(own)), _HOST):
            rows, columns = pairs[part].unbind(1)
            differences = queries[rows.numpy()] - self._points[columns.numpy()]
            squares[rows, columns] = torch.from_numpy(_by_row(np.add, differences, differences.data**2))
        return squares


def _nearest(scores: Tensor, norms: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The lengths and columns of the least ``scores + norms``. Those equal in float32 go in column order."""
    columns = earliest(scores, count, lambda some: (some + norms).clamp_min_(0).sqrt_().float())
    return scores.gather(1, columns).add_(norms).clamp_min_(0).sqrt_(), columns


def _like(matrix: scipy.sparse.csr_array, values: np.ndarray) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def _by_row(operation: np.ufunc, matrix: scipy.sparse.csr_array, values: np.ndarray) -> np.ndarray:
    """``operation`` over each row's share of ``values``; 0 for an empty row."""
    reduced = operation.reduceat(np.append(values, 0), matrix.indptr[:-1])
    return reduced * (np.diff(matrix.indptr) > 0)


def _as_csr(rows: Tensor) -> scipy.sparse.csr_array:
    return (
        rows.tocsr()
        if isinstance(rows, SparseRows)
        else scipy.sparse.csr_array(rows[0].double().cpu().numpy())
    )


def nearest_in_graph(queries: SparseRows, k: int, own: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """``(1, queries, k)`` lengths and indices from each query's stored distances; inf where they run out."""
    graph = queries.tocsr().tocoo()
    usable = graph.col != own.cpu().numpy().ravel()[graph.row]
    if mask is not None:
        usable &= mask[0].cpu().numpy()[graph.col]
    rows, columns, values = graph.row[usable], graph.col[usable], graph.data[usable]
    order = np.lexsort((values, rows))
    ranks = np.arange(len(rows)) - np.searchsorted(rows, np.arange(graph.shape[0]))[rows]
    lengths, indices = np.full((graph.shape[0], k), np.inf), np.zeros((graph.shape[0], k), np.int64)
    at, order = (rows[ranks < k], ranks[ranks < k]), order[ranks < k]
    lengths[at], indices[at] = values[order], columns[order]
    return torch.from_numpy(lengths)[None], torch.from_numpy(indices)[None]
