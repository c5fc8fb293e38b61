"""Validation of the weights, node indices and node positions that users give."""

import numpy as np
from torch import Tensor

from torchid.inputs import ArrayLike, as_tensor, check_number, check_points

# Beyond this the data's pull is lost in the rounding of the springs.
_MAX_MODULUS = 1e9


def check_modulus(value: float | str, name: str) -> float:
    """A validated lambda, mu or penalty."""
    return check_number(value, name, high=_MAX_MODULUS, allow_low=True)


def check_weights(sample_weight: ArrayLike | None, n_points: int) -> Tensor | None:
    """Validated float64 weights. They may all be 0, as in one rank's shard."""
    if sample_weight is None:
        return None
    weights = as_tensor(sample_weight, "sample_weight").detach().double()
    if weights.shape != (n_points,):
        raise ValueError(f"sample_weight must have shape ({n_points},); got {tuple(weights.shape)}.")
    if not bool((weights.isfinite() & (weights >= 0)).all()):
        raise ValueError("sample_weight must be finite and not negative.")
    return weights


def check_indices(values: ArrayLike, name: str, n_nodes: int, columns: int | None = None) -> np.ndarray:
    """Validated node indices: a vector, or rows of ``columns`` different nodes."""
    index = as_tensor(values, name).cpu().numpy()
    shape = () if columns is None else (columns,)
    if not index.size:
        return np.zeros((0, *shape), dtype=np.int64)
    if index.dtype.kind not in "iu" or not index.ndim or index.shape[1:] != shape:
        raise ValueError(
            f"{name} must be integers of shape {('n', *shape)}; got {index.dtype} {index.shape}."
        )
    if index.min() < 0 or index.max() >= n_nodes:
        raise ValueError(f"{name} must lie in 0 to {n_nodes - 1}; got {index.min()} to {index.max()}.")
    if columns and (np.diff(np.sort(index, 1)) == 0).any():
        raise ValueError(f"A row of {name} names the same node twice.")
    return index.astype(np.int64)


def check_row_groups(groups: ArrayLike | None, name: str, n_rows: int) -> list[np.ndarray]:
    """Row numbers, from a boolean mask, row numbers, or a list of such groups."""
    if groups is None:
        return []
    nested = isinstance(groups, list | tuple) and any(getattr(x, "ndim", isinstance(x, list)) for x in groups)
    found = [np.atleast_1d(as_tensor(rows, name).cpu().numpy()) for rows in (groups if nested else [groups])]
    if any(rows.dtype == bool and rows.shape != (n_rows,) for rows in found):
        raise ValueError(f"A mask in {name} must have shape ({n_rows},), an entry for each row of X.")
    return [
        np.flatnonzero(rows) if rows.dtype == bool else check_indices(rows, name, n_rows) for rows in found
    ]


def check_nodes(nodes: ArrayLike, name: str, n_features: int, n_nodes: int | None = None) -> Tensor:
    """Validated ``(nodes, features)`` positions that a user gave."""
    positions = check_points(nodes, name=name).detach().double()
    if positions.shape[1] != n_features:
        raise ValueError(f"{name} has {positions.shape[1]} features, but X has {n_features}.")
    if n_nodes not in (None, len(positions)):
        raise ValueError(f"{name} must have a row for each of the {n_nodes} nodes; got {len(positions)}.")
    return positions
