"""The exact search of sparse rows, on the CPU."""

import functools
import math

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torchid.inputs import float_type
from torchid.memory import budget, chunks, empty_like
from torchid.neighbors.index import LOG
from torchid.neighbors.redundancy.identical import identical_rows
from torchid.neighbors.select import first_columns, keep_nearest
from torchid.neighbors.space import Space, round_last_bits
from torchid.sparse import SparseRows, row_keys

# A column that this share of the rows use is quicker to multiply dense: without the compiled kernel, and
# with it. Clouds that take about a tenth of a second without it never load it.
_DENSE_COLUMN, _COMPILED_POINTS = (0.1, 0.25), 3000
# Below this share of a query's squared norm, float64 products leave a squared distance too few digits.
_CANCELLED = 1e-6
# With more non-zeros than this share, or fewer features than this, dense rows are quicker to search.
_DENSE_ROWS, _FEW_FEATURES = 0.05, 128
# Blocks of the root of (points / k) leave as many minima as members to select from.
_USUAL_K, _LARGEST_BLOCK = 10, 64
# Queries in a tile: enough to pay for reading the common columns.
_FEWEST_ROWS = 64
# Codes take at most this many values.
_FEW_VALUES = 8
_FAR = 1e300
_HOST = torch.device("cpu")


def suits_sparse_index(points: Tensor, space: Space) -> bool:
    """Whether `SparseIndex` takes these points, and beats a search of dense rows.

    So it does for dense codes that are mostly zero, such as one-hot ones, which tie with most other rows.
    """
    if points.shape[-1] <= _FEW_FEATURES or len(points) > 1 or not space.is_flat or not points.is_cpu:
        return False
    if isinstance(points, SparseRows):
        return points.tocsr().nnz < _DENSE_ROWS * points.numel()

    def mostly_zero(rows: Tensor) -> bool:
        return int(rows.bool().count_nonzero()) < _DENSE_ROWS * rows.numel()

    few = points[0, :: max(1, points.shape[1] // (2 * _FEW_VALUES))].double()
    codes = mostly_zero(few) and len(few[few != 0].unique()) <= _FEW_VALUES
    return codes and points.nbytes <= budget(_HOST) and mostly_zero(points)


class SparseIndex:
    """One cloud of sparse rows, ranked by float64 products: through an inverted file for the rare columns.

    Nothing needs certifying, because pairs whose products cancel are measured from their differences.
    """

    def __init__(self, points: Tensor, mask: Tensor | None, space: Space) -> None:
        self._source, self._mask, self._space, self._matrix = points, mask, space, _as_csr(points)
        (n_points, n_features), largest = (
            self._matrix.shape,
            np.abs(self._matrix.data, dtype=float).max(initial=0),
        )
        self._unit = 2.0 ** (math.frexp(largest)[1] - 1)
        self._points = self._prepared(self._matrix)
        self._compiled = n_points > _COMPILED_POINTS
        common = (
            np.bincount(self._matrix.indices, minlength=n_features) > _DENSE_COLUMN[self._compiled] * n_points
        )
        self._columns, self._origin = np.where(common, common.cumsum() - 1, -1), None
        self._parts = dense, rare, squares = self._split(self._points)
        # A tile's blocks hold points that follow each other, which keeps ties in order. Their members lie
        # apart, since a minimum across contiguous runs is several times quicker.
        self._block = min(_LARGEST_BLOCK, math.isqrt(n_points // _USUAL_K + 1))
        n_blocks = -(-n_points // self._block)
        self._places = torch.arange(self._block * n_blocks, device=_HOST).view(self._block, -1).T.flatten()
        postings, places = rare.tocsc(), self._places[:n_points]
        columns = places.numpy().astype(postings.indices.dtype)[postings.indices]
        self._postings = scipy.sparse.csr_array(
            (postings.data, columns, postings.indptr), (n_features, len(self._places))
        )
        self._table = dense.new_zeros(len(self._places), dense.shape[1] + 1)
        self._table[:, -1] = _FAR
        self._table[places] = torch.cat(
            [-2 * dense, squares if mask is None else squares.where(mask.T.cpu(), _FAR)], 1
        )

    def _prepared(self, matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        """In float64, and in a unit that keeps the squares finite; for cosine, of length 1."""
        values, sizes = matrix.data.astype(np.float64), np.diff(matrix.indptr)
        if self._space.metric != "cosine":
            return _like(matrix, values / self._unit)
        values /= np.repeat(_by_row(np.maximum, matrix, np.abs(values)).clip(1 / _FAR), sizes)
        return _like(matrix, values / np.repeat(np.sqrt(_by_row(np.add, matrix, values**2)).clip(1), sizes))

    def _split(self, rows: scipy.sparse.csr_array) -> tuple[Tensor, scipy.sparse.csr_array, Tensor]:
        """The centred common columns, the rows without them, and the squared norms of both together."""
        columns = self._columns[rows.indices]
        dense = _entries(rows, columns >= 0, columns, self._columns.max() + 1).toarray()
        rare = _entries(rows, columns < 0, rows.indices, rows.shape[1])
        self._origin = dense.mean(0) if self._origin is None else self._origin
        dense -= self._origin
        squares = np.einsum("ij,ij->i", dense, dense) + _by_row(np.add, rare, rare.data**2)
        return torch.from_numpy(dense), rare, torch.from_numpy(squares)[:, None]

    @functools.cached_property
    def _keys(self) -> Tensor:
        return row_keys(SparseRows(self._matrix)).flatten()

    def _first_copies(self, count: int) -> Tensor:
        """The rows that are not masked and have fewer than ``count`` copies before them."""
        mask = (
            torch.ones(1, len(self._keys), dtype=torch.bool, device=_HOST)
            if self._mask is None
            else self._mask.cpu()
        )
        early = (identical_rows(self._keys.view(1, -1, 1), mask)[1] < count) & mask
        return early[0].nonzero()[:, 0]

    def nearest(self, queries: Tensor, k: int, own: Tensor) -> tuple[Tensor, Tensor]:
        """``(1, queries, k)`` lengths and indices, as `Index.nearest` gives them."""
        if self._compiled and 0 < 2 * len(kept := self._first_copies(k + 1)) <= len(self._keys):
            # Ties go to the lower index, so no row needs the later copies of a point.
            places = torch.full((len(self._keys) + 1,), -1, device=_HOST)
            places[kept] = torch.arange(len(kept), device=_HOST)
            fewer = SparseIndex(SparseRows(self._matrix[kept.numpy()])[None], None, self._space)
            lengths, indices = fewer.nearest(queries, k, places[own.cpu()])
            return lengths, kept[indices]
        asking, (dense, rare, norms), n_points = self._points, self._parts, self._points.shape[0]
        if queries is not self._source:
            asking = self._prepared(_as_csr(queries))
            dense, rare, norms = self._split(asking)
        LOG.info(
            "%d queries x %d points: sparse products, %d columns dense", own.numel(), n_points, dense.shape[1]
        )
        dense, own, count = torch.nn.functional.pad(dense, (0, 1), value=1), own[0].cpu(), min(k, n_points)
        squares, indices = norms.new_full((len(own), k), _FAR), own.new_zeros(len(own), k)
        parts = chunks(len(own), 4 * len(self._table), _HOST, least=_FEWEST_ROWS)
        tile = empty_like(norms, (parts[0].stop if parts else 0, len(self._table)))
        for part in parts:
            scores, excluded = tile[: part.stop - part.start], (own[part] >= 0).nonzero()[:, 0]
            self._multiply(dense[part], rare, rare.indptr[part.start : part.stop + 1], scores)
            scores[excluded, self._places[own[part][excluded]]] = _FAR
            found, named = self._least(scores, norms[part], count)
            # Where even the last has cancelled, others that did so may be nearer.
            if (rows := (found[:, -1] < _CANCELLED * norms[part, 0]).nonzero()[:, 0]).numel():
                every = scores[rows][:, self._places].add_(norms[part][rows])
                points = torch.arange(every.shape[1], device=_HOST).expand_as(every)
                self._measure_cancelled(every, points, rows + part.start, norms, asking, own)
                named[rows] = first_columns(every.sqrt().float(), count)
                found[rows] = every.gather(1, named[rows])
            squares[part, :count], indices[part, :count] = found, named
        self._measure_cancelled(squares, indices, torch.arange(len(own), device=_HOST), norms, asking, own)
        lengths = round_last_bits(squares.sqrt()).masked_fill_(squares > _FAR / 2, math.inf)
        if self._space.metric != "cosine":
            lengths = (lengths * self._unit).to(float_type(queries.dtype))
        return keep_nearest(lengths[None], indices[None].clamp_max_(n_points - 1), k)

    def _multiply(self, dense: Tensor, rare: scipy.sparse.csr_array, ends: np.ndarray, out: Tensor) -> None:
        """``|y|^2 - 2 x . y`` for the queries x whose rare entries lie between these ``ends``."""
        entries, postings = slice(ends[0], ends[-1]), self._postings
        columns, weights, ends = rare.indices[entries], -2 * rare.data[entries], ends - ends[0]
        if self._compiled:
            from torchid.neighbors.compiled import add_postings

            torch.mm(dense, self._table.T, out=out)
            add_postings(
                out.numpy(), ends, columns, weights, postings.indptr, postings.indices, postings.data
            )
        else:
            # `toarray` adds up the entries of a row that share a column.
            postings = postings[columns]
            postings.data *= np.repeat(weights, np.diff(postings.indptr))
            scipy.sparse.csr_array(
                (postings.data, postings.indices, postings.indptr[ends]), out.shape
            ).toarray(out=out.numpy())
            out.addmm_(dense, self._table.T)

    def _least(self, scores: Tensor, norms: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The least ``scores + norms`` and their points. Lengths that are equal in float32 go in order."""
        blocks = scores.unflatten(1, (self._block, -1))
        minima = blocks.amin(1).add_(norms).clamp_min_(0).sqrt_().float()
        chosen = first_columns(minima, min(count, minima.shape[1])).sort().values
        members = (
            blocks.mT.gather(1, chosen[..., None].expand(-1, -1, self._block))
            .flatten(1)
            .add_(norms)
            .clamp_min_(0)
        )
        places = first_columns(members.sqrt().float(), count)
        return members.gather(1, places), chosen.gather(
            1, places // self._block
        ) * self._block + places % self._block

    def _measure_cancelled(
        self,
        squares: Tensor,
        points: Tensor,
        rows: Tensor,
        norms: Tensor,
        queries: scipy.sparse.csr_array,
        own: Tensor,
    ) -> None:
        """Correct the squared distances of some ``rows`` of the queries to ``points``, from differences."""
        at = (squares < 2 * _CANCELLED * norms[rows]).nonzero().unbind(1)
        rows, points, measured = rows[at[0]], points[at], squares.new_zeros(len(at[0]))
        pairs = torch.arange(len(rows), device=_HOST)
        if len(pairs) > self._points.shape[0]:
            # Of a query that is one of the points, the exact copies are known.
            pairs = pairs[(self._keys[own[rows]] != self._keys[points]) | (own[rows] < 0)]
        for part in chunks(len(pairs), 64 * (1 + queries.nnz // max(1, len(own))), _HOST):
            differences = queries[rows[pairs[part]].numpy()] - self._points[points[pairs[part]].numpy()]
            measured[pairs[part]] = torch.from_numpy(_by_row(np.add, differences, differences.data**2))
        squares[at] = measured


def _entries(
    matrix: scipy.sparse.csr_array, kept: np.ndarray, columns: np.ndarray, width: int
) -> scipy.sparse.csr_array:
    """The entries that are ``kept``, in new ``columns``."""
    places = np.flatnonzero(kept)
    ends = places.searchsorted(matrix.indptr).astype(matrix.indptr.dtype)
    return scipy.sparse.csr_array(
        (matrix.data[places], columns[places].astype(ends.dtype), ends), (matrix.shape[0], width)
    )


def _like(matrix: scipy.sparse.csr_array, values: np.ndarray) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def _by_row(operation: np.ufunc, matrix: scipy.sparse.csr_array, values: np.ndarray) -> np.ndarray:
    """``operation`` over each row's share of ``values``; 0 for an empty row."""
    reduced = operation.reduceat(np.append(values, 0), matrix.indptr[:-1])
    return reduced * (np.diff(matrix.indptr) > 0)


def _as_csr(rows: Tensor) -> scipy.sparse.csr_array:
    if isinstance(rows, SparseRows):
        return rows.tocsr()
    at = rows[0].bool().nonzero().unbind(1)
    entries = rows[0][at].double().cpu().numpy(), tuple(axis.cpu().numpy() for axis in at)
    return scipy.sparse.csr_array(entries, tuple(rows.shape[1:]))
