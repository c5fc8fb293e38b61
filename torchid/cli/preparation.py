"""From the table as read to the points that the analyses get: gaps, counts, scaling and the metric."""

import math
from argparse import Namespace
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from torchid.inputs import as_tensor, check_points, resolve_device
from torchid.io import N_GENES, CountReduction, Table, count, is_counts, listing, reduce_counts

SAMPLE_ROWS = 10_000
"""The rows on which the drivers and the trends are computed."""
FEW_ROWS = 2_500
"""Those for the scores, whose cost is quadratic, for the still figures, and for a median or a variance."""
# A sparse matrix of up to this many cells is handled as any other.
_DENSE_CELLS = 2**24


@dataclass
class Recipe:
    """How a file's values become points. A saved fit holds it, to treat another file alike."""

    columns: list[str]
    metric: str = "euclidean"
    period: np.ndarray | None = None
    reduction: CountReduction | None = None
    centre: np.ndarray | None = None
    scale: np.ndarray | None = None

    def points(self, values: Any) -> Any:
        """The rows between which the metric measures."""
        if self.reduction is not None:
            return self.reduction.transform(values)
        if self.centre is None or self.scale is None:
            return values
        values = as_tensor(values).numpy()
        return ((values - self.centre) / self.scale).astype(np.result_type(values, np.float32))

    def flat(self, points: Any) -> np.ndarray:
        """Euclidean coordinates of the points: on the unit sphere for cosine, and on circles for periods."""
        if self.metric == "precomputed":
            raise ValueError("This needs coordinates, and the file holds distances.")
        points = as_tensor(points).numpy()
        if self.metric == "cosine":
            points = points.astype(np.result_type(points, np.float32), copy=False)
            lengths = np.sqrt(np.nansum(points**2, 1, keepdims=True))
            return points / np.where(lengths > 0, lengths, 1)
        if self.period is None:
            return points
        closed = np.isfinite(self.period)
        radii = self.period[closed] / math.tau
        angles = points[:, closed] / radii
        return np.hstack([points[:, ~closed], radii * np.cos(angles), radii * np.sin(angles)])


@dataclass
class Prepared:
    """A table to analyse: its ``points``, the mask of their ``gaps`` (or None), and a random ``order``."""

    table: Table
    recipe: Recipe
    points: Any
    gaps: np.ndarray | None
    order: np.ndarray
    device: str

    @cached_property
    def flat(self) -> np.ndarray:
        """The points for the map and the graph, which are Euclidean."""
        return self.recipe.flat(self.points)

    @cached_property
    def complete(self) -> tuple[np.ndarray | slice, np.ndarray | slice, list[str]]:
        """The rows and the columns without gaps, for what needs distances, and a note that says so."""
        everything = slice(None)
        if self.gaps is None:
            return everything, everything, []
        rows, columns = np.asarray(~self.gaps.any(1)), np.asarray(~self.gaps.any(0))
        # Fewer rows only blur a dimension. Fewer columns cap it, unless most or very many are left.
        if columns.mean() > rows.mean() and (columns.mean() >= 0.5 or columns.sum() >= len(rows)):
            note = (
                f"Many rows have gaps; this uses the {columns.sum():,} complete columns of {len(columns):,}."
            )
            return everything, columns, [note]
        if not rows.any():
            raise ValueError("Every row and most columns have a gap, and distances need complete ones.")
        return rows, everything, [f"This uses the {count(int(rows.sum()), 'complete row')} of {len(rows):,}."]

    @cached_property
    def told_in(self) -> tuple[Table, CountReduction | None, np.ndarray | None]:
        """The table that results are told in, its reduction if it holds counts, and its variable genes."""
        table, reduction = self.table.genes or self.table, self.recipe.reduction
        if table is not self.table:
            reduction = reduce_counts(table.values, n_components=1) if is_counts(table.values) else None
            if reduction is None:
                return table, None, np.sort(by_variance(table.values[self.order[:FEW_ROWS]])[:N_GENES])
        return table, reduction, None if reduction is None else reduction.genes

    def features(self, rows: np.ndarray, every_gene: bool = False) -> tuple[Any, list[str]]:
        """Some rows' features with their names: the file's values, or the variable genes' expression."""
        table, reduction, genes = self.told_in
        values, whole = table.values[rows], every_gene or genes is None
        names = table.columns if whole else np.array(table.columns, dtype=object)[genes].tolist()
        if reduction is not None:
            return reduction.expression(values, variable=not whole), names
        return values if whole else values[:, genes], names


def by_variance(values: Any) -> np.ndarray:
    """The positions of dense or sparse columns, from the most variable."""
    values = values.astype(np.float64)
    if scipy.sparse.issparse(values):
        return np.argsort(values.mean(0) ** 2 - (values**2).mean(0), kind="stable")
    return np.argsort(-pd.DataFrame(values).var().to_numpy(), kind="stable")


def prepare(table: Table, args: Namespace, recipe: Recipe | None) -> Prepared:
    """Drop empty rows and columns, and follow a saved recipe or make one."""
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    resolve_device(device, torch.empty(0))
    if recipe is not None:
        table, counts = _with_columns(table, recipe), recipe.reduction is not None
        if counts and not is_counts(table.values):
            table.notes.append("The fit takes raw counts, but these values are not whole numbers.")
    else:
        counts = table.single_cell and is_counts(table.values) if args.counts is None else args.counts
    if not counts and scipy.sparse.issparse(table.values) and math.prod(table.values.shape) <= _DENSE_CELLS:
        table = replace(table, values=table.values.toarray())

    gaps = None
    if counts:
        table = _without_rows(table, np.asarray(table.values.sum(1)) == 0, "without any count")
    elif isinstance(table.values, np.ndarray) and _has_gaps(table.values):
        table = _without_rows(table, np.isnan(table.values).all(1), "without any number")
        table = _without_empty_columns(table) if recipe is None else table
        gaps = np.isnan(table.values)
    recipe = recipe or _recipe(table, args, counts)
    if recipe.reduction is not None:
        table.notes.insert(0, recipe.reduction.note)
    order = np.random.default_rng(args.seed).permutation(len(table.rows))
    gaps = gaps if gaps is not None and gaps.any() else None
    return Prepared(table, recipe, recipe.points(table.values), gaps, order, device)


def _has_gaps(values: np.ndarray) -> bool:
    return bool(check_points(values, allow_nan=True, name="The array").sum().isnan())


def _recipe(table: Table, args: Namespace, counts: bool) -> Recipe:
    recipe = Recipe(table.columns, args.metric or Recipe.metric)
    if counts:
        if args.period or recipe.metric == "precomputed":
            raise ValueError("Counts are neither periodic nor distances. Pass --no-counts.")
        if args.standardize:
            table.notes.append(
                "--standardize does not apply to prepared counts; --no-counts turns those off."
            )
        return replace(recipe, reduction=reduce_counts(table.values))
    if periods := _periods(table, args.period):
        recipe.period = np.array([periods.get(name, np.inf) for name in table.columns])
        if recipe.metric not in ("euclidean", "manhattan"):
            raise ValueError(f"A period needs the euclidean or manhattan metric, not {recipe.metric!r}.")
    if args.standardize:
        values = as_tensor(table.values).numpy()
        lowest, varies = np.nanmin(values, 0), np.nanmax(values, 0) > np.nanmin(values, 0)
        # The minimum makes a constant column exactly 0, where its mean would leave rounding errors.
        recipe.centre = np.where(varies, np.nanmean(values, 0, dtype=np.float64), lowest)
        recipe.scale = np.where(varies, np.nanstd(values, 0, dtype=np.float64), 1)
        recipe.period = None if recipe.period is None else recipe.period / recipe.scale
    return recipe


def _periods(table: Table, given: list[float] | None) -> dict[str, float]:
    """The period of each feature that has one: as given, or else as the file states."""
    if given is None:
        stated = {name: table.periods[name] for name in table.columns if name in table.periods}
        if stated:
            table.notes.append(f"Periodic, as the file states: {listing(list(stated))}.")
        return stated
    if len(given) not in (1, len(table.columns)):
        raise ValueError(f"--period has {len(given)} values for {count(len(table.columns), 'feature')}.")
    periods = zip(table.columns, np.broadcast_to(given, len(table.columns)), strict=True)
    return {name: period for name, period in periods if np.isfinite(period)}


def _without_rows(table: Table, empty: Any, why: str) -> Table:
    if empty.all():
        raise ValueError(f"Every row is {why}.")
    if not empty.any():
        return table
    table.notes.append(
        f"Skipped {count(int(empty.sum()), 'row')} {why}: {listing(table.rows[empty].tolist())}."
    )
    return table.take(np.flatnonzero(~empty))


def _without_empty_columns(table: Table) -> Table:
    empty = np.isnan(table.values).all(0)
    unused = table.unused | dict.fromkeys(np.compress(empty, table.columns).tolist(), "empty")
    columns = np.compress(~empty, table.columns).tolist()
    return replace(table, values=table.values[:, ~empty], columns=columns, unused=unused)


def _with_columns(table: Table, recipe: Recipe) -> Table:
    """The table with a saved fit's features, found by name, in its order."""
    if table.columns == recipe.columns:
        return table
    position, fitted = {name: i for i, name in enumerate(table.columns)}, set(recipe.columns)
    absent = [name for name in recipe.columns if name not in position]
    if (
        recipe.reduction is not None
        and np.mean([recipe.columns[i] not in position for i in recipe.reduction.genes]) < 0.5
    ):
        # Single-cell files commonly drop the genes that they did not see.
        if absent:
            table.notes.append(
                f"The file lacks {count(len(absent), 'gene')} of the fit, taken as 0: {listing(absent)}."
            )
        zeros = scipy.sparse.csr_array((len(table.rows), len(absent)), dtype=table.values.dtype)
        table = replace(
            table, values=scipy.sparse.hstack([scipy.sparse.csr_array(table.values), zeros], format="csr")
        )
        position |= {name: len(position) + i for i, name in enumerate(absent)}
        absent = []
    # Nameless columns go by their positions, which agree only if their number does.
    if absent or (len(position) > len(fitted) and all(map(str.isdecimal, position))):
        lacking = f" It lacks {listing(absent)}." if absent else ""
        raise ValueError(
            f"The file has {count(len(position), 'feature')}, and the fit {len(fitted):,}.{lacking}"
        )
    unused = table.unused | {name: "not in the fit" for name in table.columns if name not in fitted}
    values = table.values[:, [position[name] for name in recipe.columns]]
    return replace(table, values=values, columns=recipe.columns, unused=unused)
