"""What describes the points: the sample sheet, and the choice of the labels."""

from dataclasses import replace
from unicodedata import normalize

import numpy as np
import pandas as pd

from torchid.io.cells import as_text
from torchid.io.columns import COUNTER, LABEL_NAME, distinct_names, find_column
from torchid.io.table import MAX_CLASSES, Table, count, listing


def join_sheet(table: Table, sheet: pd.DataFrame) -> None:
    """Add the sheet's columns to the annotations, through its column that holds the most points' names."""
    cells = sheet.set_axis(distinct_names(sheet.columns), axis=1).apply(as_text).dropna(how="all")
    if table.names is None:
        if len(cells) != len(table.rows):
            raise ValueError(
                f"It has {count(len(cells), 'row')} for {count(len(table.rows), 'point')}, which have no "
                "names to match."
            )
        table.notes.append("The points have no names, so the sample sheet was joined in row order.")
        joined = cells.reset_index(drop=True)
        naming = (column for _, column in joined.items() if _mostly_distinct_words(column))
        table.names = next(naming, None)
    else:
        joined = _by_name(table.names, cells, table.notes)
    both = pd.concat([joined, table.annotations], axis=1)
    table.annotations = both.set_axis(distinct_names(both.columns), axis=1)


def _mostly_distinct_words(column: pd.Series) -> bool:
    return column.nunique() > len(column) / 2 and pd.to_numeric(column, errors="coerce").isna().any()


def _by_name(names: pd.Series, cells: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    key = max(cells, key=lambda column: names.isin(cells[column].dropna()).sum())
    cells = cells.dropna(subset=key).drop_duplicates().set_index(key)
    matched = names.isin(cells.index)
    if not matched.any():
        raise ValueError(f"None of its columns holds the points' names, such as {listing(list(names[:3]))}.")
    if len(twice := cells.index[cells.index.duplicated()]):
        raise ValueError(f"Its column {key!r} has {twice[0]!r} in several rows that differ.")
    if absent := names[~matched].tolist():
        notes.append(f"The sample sheet has no row for {count(len(absent), 'point')}: {listing(absent)}.")
    if spare := cells.index[~cells.index.isin(names)].tolist():
        notes.append(f"No point matches {count(len(spare), 'name')} of the sample sheet: {listing(spare)}.")
    return cells.reindex(names).reset_index(drop=True)


def with_labels(table: Table, label: str | None, groups: str | None) -> Table:
    """The table with its labels: the column that is asked for, is named like one, or looks like one."""
    cells = table.annotations
    if label is not None:
        label = (
            table.labels.name if table.labels is not None else find_column(label, [*table.columns, *cells])
        )
    else:
        others = [name for name in cells if name not in (groups, getattr(table.names, "name", None))]
        named = (name for name in others if LABEL_NAME.fullmatch(name) and _is_classes(cells[name], np.inf))
        unnamed = (name for name in others if table.unused.get(name) not in ("not chosen", COUNTER))
        label = next(named, None) or next((x for x in unnamed if _is_classes(cells[x], MAX_CLASSES)), None)
    if label is None:
        return table
    labels = as_text(cells[label])
    if label in table.unused:
        table.unused[label] = "the labels"
    # Classes such as "Elm" and "elm." may be one, but "Sox2" and "SOX2" two: tell, and never merge.
    classes = pd.Series(labels.dropna().unique(), dtype=object)
    alike = classes[
        classes.map(lambda name: normalize("NFKC", name).casefold().rstrip(".")).duplicated(False)
    ]
    if len(alike):
        table.notes.append(f"These labels are spelled alike, but count as different: {listing(list(alike))}.")
    return replace(table, labels=labels)


def _is_classes(column: pd.Series, most: float) -> bool:
    distinct = pd.Series(as_text(column).dropna().unique())
    numbers = pd.to_numeric(distinct, errors="coerce")
    measured = numbers.notna().all() and (numbers % 1 != 0).any()
    return not measured and 1 < len(distinct) <= min(most, len(column) / 2)
