"""What the user asked of a file, and what came out of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

MAX_CLASSES = 60
"""As many as the figures have distinct colours for."""


@dataclass(frozen=True)
class ReadOptions:
    """The options of `read` that the readers of the formats see, and the notes that they leave."""

    label: str | None = None
    columns: Sequence[str] = ()
    exclude: Sequence[str] = ()
    transpose: bool = False
    key: str | None = None
    sep: str | None = None
    decimal: str | None = None
    header: bool | None = None
    missing: Sequence[str] = ()
    encoding: str | None = None
    groups: str | None = None
    notes: list[str] = field(default_factory=list)

    def choose(self, names: Sequence[str], defaults: Sequence[str], what: str) -> str:
        """The part of a file that ``key`` names, or else its only default. A note tells of the others."""
        if self.key not in names and (self.key is not None or len(defaults) != 1):
            problem = f"more than one {what}" if self.key is None and names else f"no {what}"
            named = "" if self.key is None else f" {self.key!r}"
            advice = f" Choose one with --key: {listing(names, 12)}." if names else ""
            raise ValueError(" ".join([f"The file has {problem}{named}.{advice}", *self.notes]))
        chosen = self.key or defaults[0]
        if len(names) > 1:
            self.notes.append(f"Read the {what} {chosen!r} of {listing(names)}; --key chooses another.")
        return chosen


@dataclass
class Table:
    """The numbers of a file, with what identifies and describes each row.

    Attributes
    ----------
    values : ndarray or sparse array of shape (points, features)
        NaN at a gap. A memory-mapped file stays mapped, and a sparse matrix sparse.
    columns : list of str
        The features' names. One without a name goes by its position from 1.
    rows : ndarray of shape (points,)
        Each point's position among the file's data rows, from 0.
    annotations : DataFrame
        A row for each point, with the other columns of the file and those of the sample sheet.
    names : Series or None
        The points' names, as text.
    labels : Series or None
        The points' classes as text, None where one has none. The Series' name is the column's.
    unused : dict of str to str
        Why each other column of the file is not a feature.
    notes : list of str
        What was skipped or decided, in plain sentences.
    single_cell : bool
        Whether the values are a single-cell file's cells by genes.
    periods : dict of str to float
        The period of each feature for which the file states one.
    genes : Table or None
        Where the values are an embedding of an AnnData's cells, the table of their genes.

    Examples
    --------
    >>> from pathlib import Path
    >>> from torchid.io import read
    >>> _ = Path("trees.csv").write_text("id,height,girth\\n7,21.5,0.8\\n9,30.1,1.1\\n")
    >>> table = read("trees.csv")
    >>> table.columns, table.unused
    (['height', 'girth'], {'id': 'a row counter or identifier'})
    """

    values: Any
    columns: list[str]
    rows: np.ndarray
    annotations: pd.DataFrame
    names: pd.Series | None = None
    labels: pd.Series | None = None
    unused: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    single_cell: bool = False
    periods: dict[str, float] = field(default_factory=dict)
    genes: "Table | None" = None

    def take(self, rows: np.ndarray) -> "Table":
        """The table of some of the points.

        Parameters
        ----------
        rows : ndarray
            A mask of the points, or their positions.

        Returns
        -------
        Table
        """

        def part(column: Any) -> Any:
            return None if column is None else column.iloc[rows].reset_index(drop=True)

        described = {"annotations": part(self.annotations), "names": part(self.names)}
        described["genes"] = self.genes and self.genes.take(rows)
        return replace(
            self, values=self.values[rows], rows=self.rows[rows], labels=part(self.labels), **described
        )


def listing(items: Sequence[object], limit: int = 6) -> str:
    """``a, b, c``, with the middle left out of a long list."""
    shown = items if len(items) <= limit else [*items[: limit - 1], "...", items[-1]]
    return ", ".join(map(str, shown))


def count(n: int, noun: str) -> str:
    """``1 row``, ``2,000 rows``."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"
