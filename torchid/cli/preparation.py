"""From the table as read to the points that the analyses get: gaps, scaling, and the sample to draw."""

from dataclasses import replace

import numpy as np

from torchid.cli.reading.table import Table, count, listing
from torchid.inputs import check_points

_SAMPLE_ROWS = 10_000
_DOMINANT_SHARE = 0.9


def prepare(table: Table, standardize: bool, seed: int) -> tuple[Table, np.ndarray | None, np.ndarray]:
    """The table to analyse, the mask of its gaps if it has any, and the rows to draw and score."""
    gaps = None
    if check_points(table.values, allow_nan=True, name="The array").sum().isnan():
        table = _without_empty(table)
        gaps = np.isnan(table.values)
    n_points = len(table.values)
    sample = np.sort(np.random.default_rng(seed).permutation(n_points)[:_SAMPLE_ROWS])
    if standardize:
        table = replace(table, values=_standardized(table.values))
    elif len(table.columns) > 2:
        shown = table.values[sample].astype(np.float64)
        variances = np.ma.masked_invalid(shown).var(0).filled(0) if gaps is not None else shown.var(0)
        if variances.max() > _DOMINANT_SHARE * variances.sum():
            name, share = table.columns[variances.argmax()], variances.max() / variances.sum()
            table.notes.append(
                f"Column {name!r} holds {share:.0%} of the variance, so distances mostly measure it. "
                "If the columns' units differ, pass --standardize."
            )
    return table, gaps if gaps is not None and gaps.any() else None, sample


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
