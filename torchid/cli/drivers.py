"""The features that go with each map axis, branch, segment and lineage."""

import math
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.special import stdtrit

from torchid.cli.fitting import Fits
from torchid.cli.preparation import Prepared

_SHOWN = 5
"""Of the features that rise, and of those that fall."""
_ERROR_RATE = 0.05


def drivers(data: Prepared, fits: Fits, points: pd.DataFrame) -> dict[str, dict[str, dict[str, float]]]:
    """By kind and then by axis, branch or segment: the leading features and their correlations with it."""
    if data.recipe.metric == "precomputed":
        return {}
    chosen, targets = points.iloc[fits.sample], {}
    if "map_x" in chosen:
        targets["map"] = chosen[["map_x", "map_y"]]
    for kind in ("branch", "segment"):
        if kind in chosen and (members := chosen[kind].where(chosen[kind] >= 0)).nunique() > 1:
            targets[kind] = pd.get_dummies(members.astype("Int64")).rename(columns=str)
    if not targets:
        return {}
    values, names = data.features(fits.sample)
    values = _unwrapped(values, data) if data.recipe.period is not None and not data.table.genes else values
    frame = pd.concat(targets, axis=1)
    # Bonferroni's bound keeps out what the best of so many features would reach by chance.
    freedom = max(len(chosen) - 2, 1)
    chance = 1 / math.sqrt(1 + freedom / stdtrit(freedom, _ERROR_RATE / 2 / len(names)) ** 2)
    found: dict[str, dict[str, dict[str, float]]] = {kind: {} for kind in targets}
    for (kind, target), scores in zip(
        frame.columns, _correlations(frame.to_numpy(float), values), strict=True
    ):
        found[kind][target] = _leading(pd.Series(scores, names)[np.abs(scores) > chance])
    return found


def lineage_drivers(trends: Any) -> dict[str, dict[str, float]]:
    """For each lineage, the leading features and the change of their trends from its start to its end."""
    found = {}
    for lineage in trends.lineages:
        table = trends.along(lineage)
        # Weighted by how much of a feature its trend is, so that large units don't win.
        weights = np.sqrt(trends.explained.clip(0)) / trends.table["effect"].where(lambda effect: effect > 0)
        scores = (table["change"] * weights)[table["q_value"] < _ERROR_RATE]
        found[lineage] = {name: float(f"{table.at[name, 'change']:.4g}") for name in _leading(scores)}
    return found


def _leading(scores: pd.Series) -> dict[str, float]:
    leaders = pd.concat([scores[scores > 0].nlargest(_SHOWN), scores[scores < 0].nsmallest(_SHOWN)])
    return {str(name): round(float(score), 3) for name, score in leaders.items()}


def _correlations(targets: np.ndarray, values: Any) -> np.ndarray:
    """``(targets, features)`` Pearson correlations. A gap counts as the mean."""
    targets = np.nan_to_num(targets - np.nanmean(targets, 0))
    if scipy.sparse.issparse(values):
        values = values.astype(np.float64)
        squares = (values**2).sum(0) - values.sum(0) ** 2 / len(targets)
    else:
        frame = pd.DataFrame(values, dtype=np.float64)
        values = np.nan_to_num((frame - frame.mean()).to_numpy())
        squares = np.einsum("ij,ij->j", values, values)
    norms = np.outer(np.linalg.norm(targets, axis=0), np.sqrt(squares.clip(0)))
    return (values.T @ targets).T / np.where(norms > 0, norms, np.inf)


def _unwrapped(values: np.ndarray, data: Prepared) -> np.ndarray:
    """Periodic features, cut opposite their circular means, where they are rarest."""
    periods = np.asarray(data.recipe.period) * (1 if data.recipe.scale is None else data.recipe.scale)
    closed, values = np.isfinite(periods), values.astype(np.float64)
    turns = np.exp(2j * np.pi * values[:, closed] / periods[closed])
    values[:, closed] = np.angle(turns * np.nansum(turns, 0).conj())
    return values
