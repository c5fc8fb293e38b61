"""From the table as read to the points that the analyses get: gaps, scaling and far-out rows."""

from argparse import Namespace
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from torchid.inputs import check_points, resolve_device
from torchid.io import MAX_CLASSES, Table, count, listing
from torchid.memory import chunks
from torchid.numerics import inlier_mask

_SAMPLE_ROWS = 10_000
_DOMINANT_SHARE = 0.9


@dataclass
class Prepared:
    """A table to analyse, with the mask of its ``gaps`` (or None) and of its ``far`` rows.

    ``sample`` lists the rows to draw and score, and ``classes`` their labels, if a legend can hold them.
    """

    table: Table
    gaps: np.ndarray | None
    far: np.ndarray
    sample: np.ndarray
    classes: np.ndarray | None
    device: str


def prepare(table: Table, args: Namespace) -> Prepared:
    """Drop empty rows and columns, and scale. For a map or a tree, find the far-out rows."""
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    resolve_device(device, torch.empty(0))
    classes = [] if table.labels is None else sorted(table.labels.dropna().unique())
    if args.root is not None and args.root not in classes:
        raise ValueError(
            f"--root {args.root!r} is not a class of the labels: {listing(classes, 12) or 'none'}."
        )
    gaps = None
    table = replace(table, values=table.values.toarray()) if hasattr(table.values, "toarray") else table
    if check_points(table.values, allow_nan=True, name="The array").sum().isnan():
        table = _without_empty(table)
        gaps = np.isnan(table.values) if np.isnan(table.values).any() else None
    if args.standardize:
        table = replace(table, values=_standardized(table.values))
    sample = np.sort(np.random.default_rng(args.seed).permutation(len(table.values))[:_SAMPLE_ROWS])
    # A thousand rows are enough for a median and a variance.
    few = pd.DataFrame(table.values[sample[:: 1 + len(sample) // 1000]], dtype=np.float64)
    elastic = args.command not in ("estimate", "segment")
    far = _far_rows(table, few.median().to_numpy()) if elastic else np.zeros(len(table.values), bool)
    shares = (few.var() / few.var().sum()).fillna(0).to_numpy()
    if len(shares) > 2 and not (args.standardize or far.any()) and shares.max() > _DOMINANT_SHARE:
        table.notes.append(
            f"Column {table.columns[shares.argmax()]!r} holds {shares.max():.0%} of the variance, so "
            "distances mostly measure it. If the columns' units differ, pass --standardize."
        )
    sample = sample[~far[sample]]
    return Prepared(table, gaps, far, sample, _classes(table, sample), device)


def _classes(table: Table, sample: np.ndarray) -> np.ndarray | None:
    if table.labels is None:
        return None
    labels = table.labels.iloc[sample]
    if not 0 < labels.nunique() <= MAX_CLASSES:
        table.notes.append(
            f"The figures and scores leave out the labels: they take 1 to {MAX_CLASSES} classes."
        )
        return None
    if labels.dropna().str.fullmatch(r"0|-?[1-9][0-9]*").all():
        # As numbers, class 10 comes after class 9.
        return np.array([label and int(label) for label in labels], dtype=object)
    return labels.to_numpy()


def _far_rows(table: Table, median: np.ndarray) -> np.ndarray:
    values = table.values
    parts = chunks(len(values), 24 * values.shape[1], torch.device("cpu"))
    squares = np.concatenate([np.nansum((values[part] - median) ** 2, 1) for part in parts])
    far = ~inlier_mask(torch.from_numpy(np.sqrt(squares))).numpy()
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


def complete(data: Prepared) -> tuple[np.ndarray, np.ndarray | slice, list[str]]:
    """The data without gaps, for what needs distances; the rows that they are; and a note that says so."""
    values, gaps = data.table.values, data.gaps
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
        table.take(rows),
        values=table.values[np.ix_(rows, columns)],
        columns=np.compress(columns, table.columns).tolist(),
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
