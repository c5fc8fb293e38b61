"""From raw single-cell counts to principal components, without a dense copy."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from torchid.state import Storable

N_GENES, N_COMPONENTS = 2000, 50
"""The usual sizes in single-cell work."""
_BLOCK_CELLS = 2048
# Genes are compared with those of like mean, in this many groups. One seen in fewer cells is left out.
_MEAN_GROUPS, _FEWEST_CELLS = 20, 3
# The effect of depth is computed at these multiples of the median total, and interpolated between them.
_DEPTHS = np.geomspace(2.0**-10, 2.0**10, 41)


def is_counts(matrix: Any) -> bool:
    """Whether a single-cell matrix holds raw counts: whole numbers, none negative, of over 50 genes.

    Parameters
    ----------
    matrix : array or sparse matrix of shape (cells, genes)
        The values.

    Returns
    -------
    bool

    Examples
    --------
    >>> import numpy as np
    >>> from torchid.io import is_counts
    >>> counts = np.random.default_rng(0).poisson(0.5, (100, 300))
    >>> is_counts(counts), is_counts(np.log1p(counts))
    (True, False)
    """
    values = matrix.tocsr().data if scipy.sparse.issparse(matrix) else np.asarray(matrix)
    if matrix.shape[1] <= N_COMPONENTS or not values.size or not values.min() >= 0:
        return False
    parts = np.array_split(values, 1 + values.size // 2**22)
    return values.dtype.kind != "b" and all((part == np.rint(part)).all() for part in parts)


@dataclass(frozen=True)
class CountReduction(Storable):
    """The way from counts to principal components that `reduce_counts` found.

    Attributes
    ----------
    n_genes : int
        The number of genes in the counts.
    total : float
        The median cell's total count, to which every cell is scaled.
    genes : ndarray of shape (variable genes,)
        The positions of the variable genes.
    baselines : ndarray of shape (depths, variable genes)
        The mean logged value of each, in cells of rising depth, if they differed by sampling alone.
    axes : ndarray of shape (components, variable genes)
        The loadings.

    Examples
    --------
    >>> import numpy as np
    >>> from torchid.io import reduce_counts
    >>> counts = np.random.default_rng(0).poisson(0.5, (100, 300))
    >>> reduce_counts(counts).note
    'Raw counts were normalised to ... per cell, logged, cut to the 300 most variable genes of 300, ...'
    """

    n_genes: int
    total: float
    genes: np.ndarray
    baselines: np.ndarray
    axes: np.ndarray

    @property
    def note(self) -> str:
        """What is done to the counts, in a sentence."""
        return (
            f"Raw counts were normalised to {self.total:,.0f} per cell, logged, cut to the "
            f"{len(self.genes):,} most variable genes of {self.n_genes:,}, and reduced to {len(self.axes)} "
            "principal components."
        )

    def expression(self, counts: Any, variable: bool = False) -> scipy.sparse.csr_array:
        """The normalised and logged values, in which to tell results.

        Parameters
        ----------
        counts : array or sparse matrix of shape (cells, genes)
            Raw counts.
        variable : bool, default=False
            Whether to return only the variable genes.

        Returns
        -------
        sparse array of shape (cells, genes) or (cells, variable genes)
        """
        blocks = self._logged(counts, self.genes if variable else slice(None))
        return scipy.sparse.vstack([block for block, _ in blocks], format="csr")

    def transform(self, counts: Any) -> np.ndarray:
        """The principal components of these cells, or of new ones with the same genes.

        Parameters
        ----------
        counts : array or sparse matrix of shape (cells, genes)
            Raw counts.

        Returns
        -------
        ndarray of shape (cells, components)
        """
        origins = self.baselines @ self.axes.T
        blocks = self._logged(counts, self.genes)
        return np.concatenate([block @ self.axes.T - shares @ origins for block, shares in blocks])

    def _logged(self, counts: Any, genes: Any) -> Iterator[tuple[Any, np.ndarray]]:
        """Blocks of logged values, each with its cells' ``(cells, depths)`` shares of the baselines."""
        if counts.shape[1] != self.n_genes:
            raise ValueError(f"The counts have {counts.shape[1]:,} genes, but {self.n_genes:,} were fitted.")
        for block, totals in _blocks(counts):
            place = np.interp(np.log(totals / self.total), np.log(_DEPTHS), np.arange(len(_DEPTHS)))
            shares = (1 - np.abs(place[:, None] - np.arange(len(_DEPTHS)))).clip(0).astype(np.float32)
            yield _scaled(block[:, genes], self.total / totals).log1p(), shares


def reduce_counts(counts: Any, *, n_genes: int = N_GENES, n_components: int = N_COMPONENTS) -> CountReduction:
    """Find the variable genes of raw counts, and the principal components of their logged values.

    Each cell is scaled to the median total, and ``log(1 + x)`` taken. Genes are ranked by their variance over
    their mean, against genes of like mean. Even so a shallow cell, with more zeros, has lower logs, and depth
    would be a leading component. So each cell is centred on what Poisson sampling gives at its own depth.

    Parameters
    ----------
    counts : array or sparse matrix of shape (cells, genes)
        Raw counts. They are read in blocks of cells, and never made dense as a whole.
    n_genes : int, default=2000
        The most genes to keep.
    n_components : int, default=50
        The most components to keep.

    Returns
    -------
    CountReduction

    Examples
    --------
    >>> import numpy as np
    >>> from torchid.io import reduce_counts
    >>> counts = np.random.default_rng(0).poisson(0.5, (100, 300))
    >>> reduce_counts(counts, n_components=10).transform(counts).shape
    (100, 10)
    """
    # Imported here, so that reading a file does not wait for torch.
    import torch

    from torchid.inputs import check_count
    from torchid.numerics import leading_axes

    counts = scipy.sparse.csr_array(counts) if scipy.sparse.issparse(counts) else np.asarray(counts)
    n_cells, n_components = counts.shape[0], check_count(n_components, "n_components")
    total = float(np.median(np.concatenate([totals for _, totals in _blocks(counts)])))
    means, genes = _variable_genes(counts, total, check_count(n_genes, "n_genes"))
    baselines = _expected_logs(means[genes])
    unreduced = CountReduction(counts.shape[1], total, genes, baselines, np.empty((0, len(genes))))
    products, centre = np.zeros((len(genes), len(genes))), np.zeros(len(genes))
    for block, shares in unreduced._logged(counts, genes):
        residuals = block.toarray() - shares @ baselines
        products += residuals.T @ residuals
        centre += residuals.sum(0) / n_cells
    covariance = torch.from_numpy(products / n_cells - np.outer(centre, centre))
    n_axes = min(n_components, len(genes), n_cells - 1)
    _, axes = leading_axes(lambda V: covariance if V is None else covariance @ V, len(genes), n_axes)
    baselines = (baselines + centre).astype(np.float32)
    return CountReduction(counts.shape[1], total, genes, baselines, axes.float().numpy())


def _blocks(counts: Any) -> Iterator[tuple[Any, np.ndarray]]:
    """Sparse float32 blocks of cells, with their totals. An empty cell counts as having one read."""
    counts = scipy.sparse.csr_array(counts) if scipy.sparse.issparse(counts) else counts
    for start in range(0, counts.shape[0], _BLOCK_CELLS):
        block = scipy.sparse.csr_array(counts[start : start + _BLOCK_CELLS].astype(np.float32))
        if not (np.isfinite(block.data) & (block.data >= 0)).all():
            raise ValueError(
                "Counts can't be negative, infinite or missing. Are these values prepared already?"
            )
        totals = block.sum(1).astype(np.float64)
        yield block, np.where(totals > 0, totals, 1)


def _scaled(block: Any, factors: np.ndarray) -> Any:
    values = block.data * np.repeat(factors.astype(np.float32), np.diff(block.indptr))
    return scipy.sparse.csr_array((values, block.indices, block.indptr), block.shape)


def _variable_genes(counts: Any, total: float, n_genes: int) -> tuple[np.ndarray, np.ndarray]:
    """Every gene's mean after scaling, and the positions of the most variable."""
    moments = np.zeros((3, counts.shape[1]))
    for block, totals in _blocks(counts):
        values = _scaled(block, total / totals).data.astype(np.float64)
        moments += [np.bincount(block.indices, x, counts.shape[1]) for x in (values > 0, values, values**2)]
    cells, means, squares = moments[0], moments[1] / counts.shape[0], moments[2] / counts.shape[0]
    seen = np.flatnonzero((cells >= _FEWEST_CELLS) & (squares > means**2))
    if len(seen) < 2:
        raise ValueError(f"The counts have under two genes that vary and are seen in {_FEWEST_CELLS} cells.")
    seen = seen[means[seen].argsort(kind="stable")]
    dispersions = np.array_split(
        np.log(squares[seen] / means[seen] - means[seen]), min(_MEAN_GROUPS, len(seen))
    )
    scores = np.concatenate([(group - np.median(group)) / (group.std() or 1) for group in dispersions])
    return means, np.sort(seen[np.argsort(-scores, kind="stable")[:n_genes]])


def _expected_logs(means: np.ndarray) -> np.ndarray:
    """``(depths, genes)`` values of ``E log(1 + K / s)``, for ``K`` Poisson with mean ``s * means``.

    ``log(1 + x)`` is the integral of ``exp(-u) (1 - exp(-u x)) / u``, whose expectation has a closed form.
    """
    step = 0.5
    u, depths = np.exp(np.arange(-20, 3, step)), _DEPTHS[:, None, None]
    terms = -np.expm1(means[:, None] * depths * np.expm1(-u / depths))
    return (terms @ np.exp(-u) * step).astype(np.float32)
