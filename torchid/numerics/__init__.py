"""Numerical building blocks that several parts share."""

from torchid.numerics.outliers import BULK_SHARE, inlier_mask, outlier_radius, weighted_quantile
from torchid.numerics.pca import (
    LONG_PRODUCT,
    PrincipalComponents,
    centred,
    covariance_spectrum,
    eigenvalues,
    gram,
    leading_axes,
    smaller_gram,
    sparse_gram,
)
from torchid.numerics.tensors import (
    as_words,
    flagged_rows,
    full_float32,
    median,
    quantile,
    take_rows,
    tree_roots,
)

__all__ = [
    "BULK_SHARE",
    "LONG_PRODUCT",
    "PrincipalComponents",
    "as_words",
    "centred",
    "covariance_spectrum",
    "eigenvalues",
    "flagged_rows",
    "full_float32",
    "gram",
    "inlier_mask",
    "leading_axes",
    "median",
    "outlier_radius",
    "quantile",
    "smaller_gram",
    "sparse_gram",
    "take_rows",
    "tree_roots",
    "weighted_quantile",
]
