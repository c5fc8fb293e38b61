"""Sparse rows that pass through the library as a tensor, and become dense only a few at a time."""

import math
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchid.memory import check_memory

_HOST = torch.device("cpu")


class SparseRows(Tensor):
    """A read-only ``(..., features)`` tensor on the CPU, whose rows are some of a sparse matrix's.

    Selecting rows or columns and reshaping the leading axes keep it sparse. Any other operation sees a dense
    copy, so select first. In a ``graph`` of distances an absent entry is unknown, and there is no such copy.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _matrix: scipy.sparse.csr_array
    _rows: Tensor
    graph: bool

    @staticmethod
    def __new__(cls, matrix: Any, graph: bool = False, rows: Tensor | None = None) -> "SparseRows":
        if rows is None:
            matrix = scipy.sparse.csr_array(matrix)
            if not matrix.has_canonical_format:
                matrix = matrix.copy()
                matrix.sum_duplicates()
            rows = torch.arange(matrix.shape[0], device=_HOST)
        dtype = torch.from_numpy(np.empty(0, matrix.dtype)).dtype
        self = Tensor._make_wrapper_subclass(cls, (*rows.shape, matrix.shape[1]), dtype=dtype, device=_HOST)
        self._matrix, self._rows, self.graph = matrix, rows, graph
        return self

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"Sparse rows are read-only, but {operation} writes to them.")
        args, kwargs = tree_map_only(cls, cls.contiguous, (args, kwargs or {}))
        return operation(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SparseRows(shape={tuple(self.shape)}, dtype={self.dtype}, graph={self.graph})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return SparseRows, (self._matrix, self.graph, self._rows)

    def __deepcopy__(self, memo: Any) -> "SparseRows":
        return self.clone()

    def clone(self, **_: Any) -> "SparseRows":
        return SparseRows(self.tocsr().copy(), self.graph).reshape(self.shape)  # type: ignore[return-value]

    def tocsr(self) -> scipy.sparse.csr_array:
        """All the rows, one after another. The result may be the user's own matrix: never write to it."""
        rows = self._rows.flatten().numpy()
        return self._matrix if np.array_equal(rows, np.arange(self._matrix.shape[0])) else self._matrix[rows]

    def contiguous(self, *_: Any, **__: Any) -> Tensor:
        """The dense copy."""
        if self.graph:
            raise ValueError(
                "This needs the points themselves, or all their distances; a neighbour graph holds only each "
                "row's nearest. Pass the points, or use an estimator on distance ratios, like TwoNN."
            )
        check_memory(self.numel() * self.itemsize, "A dense copy of the sparse rows", _HOST)
        return torch.from_numpy(self.tocsr().toarray()).view(self.shape)

    def known_distances(self) -> Tensor:
        """A dense copy of some rows of a graph, with inf for what it does not hold."""
        entries = self.tocsr().tocoo()
        dense = np.full(entries.shape, np.inf, np.result_type(entries.dtype, np.float32))
        dense[entries.row, entries.col] = entries.data
        return torch.from_numpy(dense).view(self.shape)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.contiguous().to(*args, **kwargs)

    def double(self) -> Tensor:
        return self.to(torch.float64)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.contiguous().numpy()

    def _with(self, rows: Tensor) -> "SparseRows":
        return SparseRows(self._matrix, self.graph, rows)

    def detach(self) -> "SparseRows":
        return self

    def reshape(self, *shape: Any) -> Tensor:
        shape = torch.empty(self.shape, device="meta").reshape(*shape).shape
        return (
            self._with(self._rows.reshape(shape[:-1]))
            if shape[-1:] == self.shape[-1:]
            else self.contiguous().view(shape)
        )

    view = reshape  # type: ignore[assignment]

    def flatten(self, *axes: Any, **named: Any) -> Tensor:
        return self.reshape(torch.empty(self.shape, device="meta").flatten(*axes, **named).shape)

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self[(slice(None),) * (dim % self.ndim) + (index,)]

    def __getitem__(self, index: Any) -> Tensor:
        index = tree_map_only(Tensor, Tensor.cpu, index if isinstance(index, tuple) else (index,))
        n_axes = sum(
            part.ndim if getattr(part, "dtype", None) == torch.bool else part is not None for part in index
        )
        if n_axes < self.ndim and not any(part is ... for part in index):
            return self._with(self._rows[index])
        *leading, last = index
        if (isinstance(last, slice) or getattr(last, "ndim", 0) == 1) and all(
            part is ... or isinstance(part, slice) for part in leading
        ):
            columns = last if isinstance(last, slice) else np.asarray(last)
            return SparseRows(
                self._matrix[:, columns].sorted_indices(), self.graph, self._rows[tuple(leading)]
            )
        return self.contiguous()[index]


def with_dtype(points: Tensor, dtype: torch.dtype) -> Tensor:
    """``points.to(dtype)``, under which sparse rows stay sparse."""
    if not isinstance(points, SparseRows):
        return points.to(dtype)
    matrix = points.tocsr().astype(torch.empty(0, dtype=dtype, device=_HOST).numpy().dtype, copy=False)
    return SparseRows(matrix, points.graph).reshape(points.shape)


def stored_values(points: Tensor) -> Tensor:
    """The entries that sparse rows store, or all those of dense ones."""
    return torch.tensor(points.tocsr().data, device=_HOST) if isinstance(points, SparseRows) else points


def row_keys(points: Tensor) -> Tensor:
    """Dense ``(..., rows, columns)`` that are equal only where the rows are: dense rows themselves."""
    if not isinstance(points, SparseRows):
        return points
    matrix = points.tocsr()
    hashes = matrix @ np.random.default_rng(0).normal(size=matrix.shape[1])
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    keys = first[inverse]
    later = np.flatnonzero(keys != np.arange(len(keys)))
    collided = later[np.diff((matrix[later] != matrix[keys[later]]).indptr) > 0]
    keys[collided] = collided
    return torch.from_numpy(keys).view(*points.shape[:-1], 1)


def used_width(points: Tensor, n_rows: int) -> int:
    """About how many columns `used_columns` leaves of ``n_rows`` of the points."""
    if not isinstance(points, SparseRows):
        return points.shape[-1]
    return min(points.shape[-1], 1 + math.ceil(n_rows * points._matrix.nnz / points._matrix.shape[0]))


def used_columns(patches: Tensor, rotate: bool = False) -> Tensor:
    """Dense ``(..., rows, columns)`` of the same geometry: a sparse patch keeps the columns it uses.

    With ``rotate``, the columns that one row alone uses become one, which keeps the inner products.
    """
    if not isinstance(patches, SparseRows) or patches.graph:
        return patches
    matrix, (n_rows, n_features) = patches.tocsr().tocoo(), patches.shape[-2:]
    rows, values = matrix.row, matrix.data
    keys = rows.astype(np.int64) // n_rows * n_features + matrix.col
    if rotate:
        _, column, counts = np.unique(keys, return_inverse=True, return_counts=True)
        shared, alone = np.flatnonzero(counts[column] > 1), np.flatnonzero(counts[column] == 1)
        starts = np.flatnonzero(np.diff(rows[alone], prepend=-1))
        norms = np.hypot.reduceat(np.abs(values[alone], dtype=float), starts)
        kept = np.concatenate([shared, alone[starts]])
        rows, keys, values = rows[kept], keys[kept], np.concatenate([values[shared], norms])
    used, columns = np.unique(keys, return_inverse=True)
    columns -= np.searchsorted(used, keys // n_features * n_features)
    dense = np.zeros((matrix.shape[0], columns.max(initial=0) + 1), values.dtype)
    dense[rows, columns] = values
    return torch.from_numpy(dense).unflatten(0, patches.shape[:-1])
