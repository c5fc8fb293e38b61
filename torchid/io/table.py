"""What the user asked of a file, and what came out of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

MAX_CLASSES = 60
"""As many as the figures have distinct colours for."""


@dataclass(frozen=True)
class ReadOptions:
    """The command line's input options, under their names there."""

    label: str | None = None
    columns: Sequence[str] = ()
    exclude: Sequence[str] = ()
    transpose: bool = False
    key: str | None = None
    sep: str | None = None
    decimal: str | None = None
    header: bool | None = None
    missing: Sequence[str] = ()
    encoding: str = "utf-8-sig"


@dataclass
class Table:
    """Numbers ready to analyse, with what identifies each row."""

    values: np.ndarray
    """``(points, features)``, NaN at a gap. A memory-mapped file stays mapped."""
    columns: list[str]
    rows: np.ndarray
    """``(points,)`` positions among the file's data rows, from 0."""
    names: pd.Series | None = None
    labels: pd.Series | None = None
    """Text, or None where a point has no label. The Series' name is the column's."""
    unused: dict[str, str] = field(default_factory=dict)
    """Why each other column is not a feature."""
    notes: list[str] = field(default_factory=list)


def listing(items: Sequence[object], limit: int = 6) -> str:
    """``a, b, c``, with the middle left out of a long list."""
    shown = items if len(items) <= limit else [*items[: limit - 1], "...", items[-1]]
    return ", ".join(map(str, shown))


def count(n: int, noun: str) -> str:
    """``1 row``, ``2,000 rows``."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"
