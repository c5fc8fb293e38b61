"""Principal components: all of them through the smaller Gram matrix, or the first few in a few passes."""

from collections.abc import Callable, Iterable

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torchid.memory import check_memory, chunks, empty_like
from torchid.numerics.tensors import median
from torchid.sparse import SparseRows

# cuSOLVER takes a workspace for each matrix of a batch, and refuses about 32,000 of them.
_MOST_MATRICES = 2048
# Block Lanczos with these converges on any spectrum in which the leading axes are distinct enough to matter.
_PASSES, _SPARE_AXES = 10, 5
# Up to this many features, one pass for the whole covariance is cheaper than those passes.
_DENSE_FEATURES = 400
# In a float64 Gram matrix, eigenvalues this far below the largest are rounding error.
_ROUNDING = 1e-14
_COMMON_COLUMN = 0.05
LONG_PRODUCT = 192
"""From this many terms, a product costs the CPU more than storing it twice."""
# Bands of fewer rows than half the first multiply slowly, and those of more than the second save less.
_FEWEST_HALVED, _BAND = 96, 256


def eigenvalues(matrices: Tensor) -> Tensor:
    """``(..., n)`` eigenvalues of symmetric ``(..., n, n)`` matrices, largest first."""
    parts = matrices.reshape(-1, *matrices.shape[-2:]).split(_MOST_MATRICES)
    return torch.cat([torch.linalg.eigvalsh(part) for part in parts]).view(matrices.shape[:-1]).flip(-1)


def gram(rows: Tensor) -> Tensor:
    """``rows @ rows.mT``, which autocast leaves alone. On the CPU each long product serves both its rows."""
    *batch, n_rows, n_columns = rows.shape
    if not rows.is_cpu or n_rows < _FEWEST_HALVED or n_columns < LONG_PRODUCT:
        return torch.matmul(rows, rows.mT, out=rows.new_empty(*batch, n_rows, n_rows))
    products, step = empty_like(rows, (*batch, n_rows, n_rows)), min(_BAND, -(-n_rows // 2))
    for start in range(0, n_rows, step):
        band, rest = slice(start, start + step), slice(start, None)
        part = torch.matmul(rows[..., band, :], rows[..., rest, :].mT, out=rows.new_empty(0))
        products[..., band, rest], products[..., rest, band] = part, part.mT
    return products


def smaller_gram(rows: Tensor) -> Tensor:
    """The inner products of the columns or of the rows, whichever are fewer. Their eigenvalues agree."""
    return gram(rows.mT if rows.shape[-1] < rows.shape[-2] else rows)


def centred(products: Tensor) -> Tensor:
    """The ``(..., k, k)`` inner products of the same vectors less their mean."""
    means = products.mean(-1, keepdim=True)
    return (products - means).sub_(means.mT - means.mean(-2, keepdim=True))


def sparse_gram(rows: scipy.sparse.csr_array, unit_length: bool = False) -> Tensor:
    """The float64 inner products of sparse rows less their mean, without a dense copy of the rows."""
    from sklearn.preprocessing import normalize

    rows = normalize(rows.astype(float)) if unit_length else rows.astype(float)
    # Columns that many rows use are quicker to multiply dense, and once centred leave nothing to cancel.
    common = np.bincount(rows.indices, minlength=rows.shape[1]) > _COMMON_COLUMN * rows.shape[0]
    dense, rare = torch.from_numpy(rows[:, common].toarray()), rows[:, ~common]
    return centred(gram(dense.sub_(dense.mean(0))).add_(torch.from_numpy((rare @ rare.T).toarray())))


class PrincipalComponents:
    """The components of centred ``(..., rows, features)`` values, which ``blocks`` yields in chunks.

    Rows that are fewer than their features (``wide``) are held at once.

    Attributes
    ----------
    squares : Tensor of shape (..., components)
        The sum of the squared scores on each component, largest first.
    rank : int
        The most components of any cloud that stand above rounding error.
    """

    def __init__(self, blocks: Callable[[], Iterable[Tensor]], wide: bool) -> None:
        self._blocks, self._rows = blocks, None
        if wide:
            parts = list(blocks())
            self._rows = torch.cat(parts, -2) if len(parts) > 1 else parts[0]
        factors = blocks() if self._rows is None else [self._rows.mT]
        squares, vectors = torch.linalg.eigh(sum(gram(part.mT) for part in factors))
        self.squares, self._vectors = squares.flip(-1), vectors.flip(-1)
        self.rank = int((self.squares > _ROUNDING * self.squares[..., :1]).sum(-1).max())

    @classmethod
    def of(cls, rows: Tensor) -> "PrincipalComponents":
        """The components of centred rows that are in memory."""
        return cls(lambda: [rows], rows.shape[-1] > rows.shape[-2])

    def whitened(self, count: int) -> Tensor:
        """``(..., rows, count)`` scores on the first components, each with a sum of squares of 1."""
        if self._rows is not None:
            return self._vectors[..., :count]
        whitening = self._scaled_vectors(count)
        return torch.cat([part @ whitening for part in self._blocks()], -2)

    def scores(self, count: int) -> Tensor:
        """``(..., rows, count)`` coordinates of the rows along the first components."""
        return self.whitened(count) * self.squares[..., None, :count].sqrt()

    def transform(self, points: Tensor) -> Tensor:
        """``(..., points, features) -> (..., points, rank)``, by projection."""
        if self._rows is None:
            return points @ self._vectors[..., : self.rank]
        return points @ self._rows.mT @ self._scaled_vectors(self.rank)

    def inverse_transform(self, scores: Tensor) -> Tensor:
        """``(..., points, count) -> (..., points, features)``, from scores on the first components."""
        if self._rows is None:
            return scores @ self._vectors[..., : scores.shape[-1]].mT
        return scores @ self._scaled_vectors(scores.shape[-1]).mT @ self._rows

    def _scaled_vectors(self, count: int) -> Tensor:
        return self._vectors[..., :count] * self.squares[..., None, :count].abs().rsqrt()


def covariance_spectrum(
    points: Tensor, mask: Tensor | None, device: torch.device, dtype: torch.dtype = torch.float64
) -> Tensor:
    """``(batch, min(points, features))`` principal variances of ``(batch, points, features)``.

    The products are taken in ``dtype``, unless the squares leave its range.
    """
    n_clouds, n_points, n_features = points.shape
    check_memory(24 * n_clouds * min(n_points, n_features) ** 2, "The covariance matrix", device)
    count = torch.tensor(n_points, device=device) if mask is None else mask.sum(1)[:, None, None]
    # Sums about a point amid the data don't cancel, however far the data or an outlier lie from the origin.
    if mask is None:
        origin = median(points[:, :: -(-n_points // 15)].to(device, dtype), 1)
    else:
        first = mask.byte().argmax(1).to(points.device)
        origin = points.take_along_dim(first[:, None, None], 1).to(device, dtype)

    def shifted(rows: slice, centre: Tensor) -> Tensor:
        part = points[:, rows].to(device, dtype) - centre
        return part if mask is None else part.mul_(mask[:, rows, None])

    if n_features > n_points and mask is None and isinstance(points, SparseRows):
        scatter = sparse_gram(points.tocsr())[None].to(device)
    elif n_features > n_points:
        vectors = shifted(slice(None), origin + shifted(slice(None), origin).sum(1, keepdim=True) / count)
        scatter = gram(vectors).double()
    else:
        scatter = origin.new_zeros(n_clouds, n_features, n_features, dtype=torch.float64)
        sums = torch.zeros_like(scatter[:, :1])
        for rows in chunks(n_points, 2 * dtype.itemsize * n_clouds * n_features, device, least=n_features):
            part = shifted(rows, origin)
            sums += part.sum(1, keepdim=True)
            scatter += gram(part.mT)
        scatter -= sums.mT * sums / count
    spread, limits = scatter.diagonal(0, 1, 2).sum(1), torch.finfo(dtype)
    if ((spread > n_points * limits.tiny / limits.eps) & (spread < limits.max)).all():
        return eigenvalues(scatter) / (count.view(-1, 1) - 1)
    if dtype != torch.float64:
        return covariance_spectrum(points, mask, device)
    raise ValueError(
        f"The variance of X, with n_samples={n_points}, is zero or beyond float64: its rows are all "
        "equal, or it needs rescaling."
    )


def leading_axes(
    covariance: Callable[[Tensor | None], Tensor], n_features: int, n_axes: int
) -> tuple[Tensor, Tensor]:
    """The first ``(axes,)`` variances and unit ``(axes, features)`` directions, in float64 on the host.

    ``covariance`` gives that matrix times ``(features, n)`` host vectors, or for ``None`` the matrix itself,
    so the rows may be streamed, sparse or spread over ranks. The passes start from fixed vectors.
    """
    width = n_axes + _SPARE_AXES
    if n_features <= max(_DENSE_FEATURES, _PASSES * width):
        variances, vectors = torch.linalg.eigh(covariance(None))
    else:
        start = torch.arange(1, n_features * width + 1, device="cpu").double().square().sin()
        basis = torch.linalg.qr(start.view(n_features, width)).Q
        images = [covariance(basis)]
        for _ in range(_PASSES - 1):
            fresh = torch.linalg.qr(torch.cat([basis, images[-1]], 1)).Q[:, -width:]
            basis = torch.cat([basis, fresh], 1)
            images.append(covariance(fresh))
        variances, vectors = torch.linalg.eigh(basis.mT @ torch.cat(images, 1))
        vectors = basis @ vectors
    return variances.flip(0)[:n_axes], vectors.mT.flip(0)[:n_axes]
