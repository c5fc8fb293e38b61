"""From the table as read to the points that the analyses get: gaps, scaling and far-out rows."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from torchid.inputs import check_points
from torchid.io import Table, count, listing
from torchid.memory import chunks

_SAMPLE_ROWS = 10_000
_DOMINANT_SHARE = 0.9
# A row is far out if it lies this many times as far from the median as 95% of the rows do.
_FAR = 5


@dataclass
class Prepared:
    """A table to analyse."""

    table: Table
    gaps: np.ndarray | None
    """``(points, features)`` mask, or None without gaps."""
    far: np.ndarray
    """``(points,)`` mask of the rows so far out that a least-squares fit would show little else."""
    sample: np.ndarray
    """The rows to draw and score."""


def prepare(table: Table, standardize: bool, seed: int, fits: bool) -> Prepared:
    """Drop empty rows and columns, and scale. With ``fits`` (a map or a tree), find the far-out rows."""
    gaps = None
    if check_points(table.values, allow_nan=True, name="The array").sum().isnan():
        table = _without_empty(table)
        gaps = np.isnan(table.values)
    if standardize:
        table = replace(table, values=_standardized(table.values))
    sample = np.sort(np.random.default_rng(seed).permutation(len(table.values))[:_SAMPLE_ROWS])
    # A thousand rows are enough for a median and a variance.
    few = pd.DataFrame(table.values[sample[:: 1 + len(sample) // 1000]], dtype=np.float64)
    far = _far_rows(table, few.median().to_numpy()) if fits else np.zeros(len(table.values), bool)
    variances = few.var().fillna(0).to_numpy()
    if (
        len(variances) > 2
        and not (standardize or far.any())
        and variances.max() > _DOMINANT_SHARE * variances.sum()
    ):
        name, share = table.columns[variances.argmax()], variances.max() / variances.sum()
        table.notes.append(
            f"Column {name!r} holds {share:.0%} of the variance, so distances mostly measure it. "
            "If the columns' units differ, pass --standardize."
        )
    return Prepared(table, gaps if gaps is not None and gaps.any() else None, far, sample[~far[sample]])


def _far_rows(table: Table, median: np.ndarray) -> np.ndarray:
    values = table.values
    parts = chunks(len(values), 24 * values.shape[1], torch.device("cpu"))
    squares = np.concatenate([np.nansum((values[part] - median) ** 2, 1) for part in parts])
    usual = np.quantile(squares, 0.95, method="higher")
    far = (squares > _FAR**2 * usual) & (usual > 0)
    if far.any():
        row = squares.argmax()
        column = np.nanargmax(np.abs(values[row] - median))
        names = (table.rows if table.names is None else table.names.to_numpy())[far].tolist()
        table.notes.append(
            f"The map and the tree are fitted and scored without {count(len(names), 'far-out row')}: "
            f"{listing(names)}. The farthest has {values[row, column]:.6g} in column "
            f"{table.columns[column]!r}, whose median is {median[column]:.6g}."
        )
    return far


def complete(values: np.ndarray, gaps: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | slice, list[str]]:
    """The data without gaps, for what needs distances; the rows that they are; and a note that says so."""
    if gaps is None:
        return values, slice(None), []
    rows, columns = np.asarray(~gaps.any(1)), np.asarray(~gaps.any(0))
    if 2 * rows.sum() < len(rows) and columns.any():
        note = (
            f"Most rows have gaps, so this uses the {columns.sum():,} complete columns of {len(columns):,}."
        )
        return values[:, columns], slice(None), [note]
    if not rows.any():
        raise ValueError("Every row and every column has a gap, and distances need complete ones.")
    return values[rows], rows, [f"This uses the {count(int(rows.sum()), 'complete row')} of {len(rows):,}."]


def _without_empty(table: Table) -> Table:
    filled = ~np.isnan(table.values)
    rows, columns = filled.any(1), filled.any(0)
    if not rows.any():
        raise ValueError("Every value is NaN.")
    if rows.all() and columns.all():
        return table
    if empty := table.rows[~rows].tolist():
        table.notes.append(f"Skipped {count(len(empty), 'row')} without any number: {listing(empty)}.")
    return replace(
        table,
        values=table.values[np.ix_(rows, columns)],
        columns=np.compress(columns, table.columns).tolist(),
        rows=table.rows[rows],
        names=None if table.names is None else table.names[rows],
        labels=None if table.labels is None else table.labels[rows],
        unused=table.unused | dict.fromkeys(np.compress(~columns, table.columns).tolist(), "empty"),
    )


def _standardized(values: np.ndarray) -> np.ndarray:
    scaled = values.astype(np.result_type(values, np.float32))
    # Starting from the minimum makes a constant column exactly 0, where its mean would leave rounding errors.
    scaled -= np.nanmin(scaled, 0)
    scaled /= np.where((top := np.nanmax(scaled, 0)) > 0, top, 1)
    scaled -= np.nanmean(scaled, 0, dtype=np.float64)
    scaled /= np.where(top > 0, np.nanstd(scaled, 0, dtype=np.float64), 1)
    return scaled
