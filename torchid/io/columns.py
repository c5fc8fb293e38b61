"""The role of each column: a feature, the labels, the rows' names, or none."""

import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from unicodedata import normalize

import numpy as np
import pandas as pd

from torchid.io.cells import parse_cells
from torchid.io.table import MAX_CLASSES, ReadOptions, Table, count, listing

_LABEL = re.compile(
    r"(.*[ _.])?(label|class|target|cluster|group|species|category|type)(e?s)?( ?\(.*)?", re.I
)
_IDENTIFIER = re.compile(r"(.*[ _.])?(id|idx|index)|row|#|Unnamed: \d+", re.I)
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.I)


def from_frame(frame: pd.DataFrame, options: ReadOptions, notes: list[str]) -> Table:
    """A table from cells of any type. The index holds the row numbers that errors give."""
    headed = any(name != "" for name in frame.columns)
    if headed and frame.columns[0] == "":
        frame = frame.set_axis(["index", *frame.columns[1:]], axis=1)
    frame = frame.set_axis(_distinct_names(frame.columns), axis=1)
    frame = _without_summary_rows(frame, notes)
    values, bad, numeric = _numbers(frame, options)
    if options.transpose:
        frame = _transposed(frame, values, numeric, headed, notes)
        values, bad, numeric = _numbers(frame, options)

    columns = list(frame.columns)
    empty = numeric & (np.isnan(values) & ~bad).all(0)
    has_number = ~np.isnan(values[:, numeric]).all(1)
    others = frame[~has_number]
    blank = others.index[(others.isna() | (others == "")).all(axis=1)]
    if not has_number.any():
        _refuse_bad_cell(frame, bad & numeric)
        raise ValueError(f"No column holds numbers. The columns are {listing(columns)}.")
    if skipped := list(others.index.difference(blank)):
        notes.append(f"Skipped {count(len(skipped), 'row')} without any number: {listing(skipped)}.")
    rows = np.flatnonzero(has_number[~frame.index.isin(blank)])
    frame, values, bad = frame[has_number], values[has_number], bad[has_number]

    wanted = _wanted(columns, options)
    unused = {columns[i]: "not chosen" if numeric[i] else "text" for i in np.flatnonzero(~(wanted & numeric))}
    unused |= {columns[i]: "empty" for i in np.flatnonzero(empty)}
    # A trailing separator makes a last column that nobody meant.
    last = columns[-1:] if empty[-1] and columns[-1] == str(len(columns)) else []
    table = _assemble(values, columns, unused, frame.drop(columns=last), options, notes, rows)
    table.unused = {name: why for name, why in table.unused.items() if name not in last}
    _refuse_bad_cell(frame, (bad | np.isinf(values)) & np.isin(columns, table.columns))
    return table


def from_array(
    values: np.ndarray,
    columns: list[str] | None,
    extras: pd.DataFrame,
    options: ReadOptions,
    notes: list[str],
) -> Table:
    """A table from a matrix, and the ``extras`` that the file has beside it for each point."""
    if values.ndim not in (1, 2) or values.size == 0 or values.dtype.kind not in "biuf":
        raise ValueError(
            f"The array must hold real numbers in the shape (points, features); it holds {values.dtype} "
            f"in the shape {values.shape}."
        )
    values = values.reshape(len(values), -1)
    if options.transpose:
        values, columns = values.T, None
    columns = _distinct_names(columns or [""] * values.shape[1])
    extras = extras if len(extras) == len(values) else pd.DataFrame(index=range(len(values)))
    unused = dict.fromkeys(np.compress(~_wanted(columns, options), columns).tolist(), "not chosen")
    return _assemble(values, columns, unused, extras, options, notes, np.arange(len(values)))


def _assemble(
    values: np.ndarray,
    columns: list[str],
    unused: dict[str, str],
    cells: pd.DataFrame,
    options: ReadOptions,
    notes: list[str],
    rows: np.ndarray,
) -> Table:
    """Take the labels and the names from ``cells`` or ``values``; the columns left are the features."""
    position = {name: i for i, name in enumerate(columns)}

    def text(name: str) -> pd.Series:
        column = cells[name] if name in cells else pd.Series(values[:, position[name]])
        codes, distinct = pd.factorize(column)
        spelled = [f"{cell:.15g}" if isinstance(cell, float) else str(cell).strip() for cell in distinct]
        # The code of a missing cell, -1, points at the None added here.
        words = np.array([*(normalize("NFC", cell) or None for cell in spelled), None], dtype=object)
        return pd.Series(words[codes], dtype=object, name=name)

    if not options.columns:
        counters = [name for name in _counters(values, columns) if name not in unused]
        if len(counters) + len(unused) < len(columns):
            unused = dict.fromkeys(counters, "a row counter or identifier") | unused
    spare = [name for name in cells if name not in position or unused.get(name) == "text"]
    spare += [name for name, why in unused.items() if why.endswith("identifier")]

    def classes(name: str) -> bool:
        column = cells[name]
        whole = column.dtype.kind != "f" or bool((column.dropna() % 1 == 0).all())
        return whole and 1 < column.nunique() <= min(MAX_CLASSES, len(column) / 2)

    label = options.label and _find(
        options.label, [*columns, *(name for name in cells if name not in position)]
    )
    if not label:
        by_name = [
            name for name in cells if _LABEL.fullmatch(name) and (name in spare or not options.columns)
        ]
        label = next((name for name in by_name + spare if name in cells and classes(name)), None)
    names = next(
        (text(name) for name in spare if name != label and text(name).nunique() > len(rows) / 2), None
    )
    if label in position:
        unused[label] = "the labels"
    if names is not None and unused.get(str(names.name)) == "text":
        unused[str(names.name)] = "row names"

    features = [name for name in columns if name not in unused]
    if not features:
        raise ValueError(f"No numeric column is left to analyse, of {listing(columns)}.")
    chosen = values[:, [position[name] for name in features]] if len(features) < len(columns) else values
    labels = text(label) if label else None
    return Table(chosen, features, rows, names, labels, unused, notes + _spelling_notes(labels))


def _spelling_notes(labels: pd.Series | None) -> list[str]:
    """Classes such as "Elm" and "elm." may be one, but "Sox2" and "SOX2" two: tell, and never merge."""
    classes = pd.Series([] if labels is None else labels.dropna().unique(), dtype=object)
    alike = classes[
        classes.map(lambda name: normalize("NFKC", name).casefold().rstrip(".")).duplicated(False)
    ]
    return [f"These labels are spelled alike, but count as different: {listing(list(alike))}."] * (
        len(alike) > 0
    )


def _numbers(frame: pd.DataFrame, options: ReadOptions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`parse_cells` for a frame of which some columns are numbers already."""
    kinds = [dtype.kind for dtype in frame.dtypes]
    numeric = np.isin(kinds, list("iuf"))
    text = np.flatnonzero(~numeric)
    values, bad = np.empty(frame.shape), np.zeros(frame.shape, bool)
    values[:, numeric] = frame.loc[:, numeric].to_numpy(np.float64, na_value=np.nan)
    cells = frame.iloc[:, text]
    if options.decimal == ",":
        # pandas reads a long file in pieces, so that a column of text may hold numbers that it has parsed.
        cells = cells.map(lambda cell: str(cell).replace(".", ",") if isinstance(cell, float) else cell)
    values[:, text], bad[:, text], numeric[text] = parse_cells(cells, options)
    return values, bad, numeric


def _refuse_bad_cell(frame: pd.DataFrame, bad: np.ndarray) -> None:
    if bad.any():
        row, column = divmod(int(bad.argmax()), bad.shape[1])
        name, cell = frame.columns[column], str(frame.iat[row, column])
        raise ValueError(
            f"Row {frame.index[row]}, column {name!r} holds {cell!r}, which is not a plain finite number "
            f"({count(int(bad.sum()), 'such cell')} in all). Correct it, read it as a gap with "
            f"--missing={cell!r}, or leave the column out with --exclude {name!r}."
        )


def _without_summary_rows(frame: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Leave out the totals and means that a spreadsheet has under its data."""
    tail = frame.tail(10).select_dtypes(exclude="number").iloc[:, :2]
    found = tail.index[tail.map(lambda cell: bool(_SUMMARY.fullmatch(str(cell)))).any(axis=1)]
    # A word that occurs further up too is a class, such as the grade "average".
    if len(found) == 0 or frame.loc[:, tail.columns].eq(tail.loc[found[0]]).iloc[:, 0].sum() > 1:
        return frame
    notes.append(f"Skipped {count(len(found), 'row')} of totals or means: {listing(list(found))}.")
    return frame.drop(index=found)


def _transposed(
    frame: pd.DataFrame, values: np.ndarray, numeric: np.ndarray, headed: bool, notes: list[str]
) -> pd.DataFrame:
    """Swap rows and columns. The header names the new rows, and the first column of names the new columns."""
    filled = (frame.notna() & (frame != "")).to_numpy()
    frame, values = frame[filled.any(1)], values[filled.any(1)]
    naming = [*frame.columns[~numeric], *_counters(values, list(frame.columns))]
    if naming[1:]:
        notes.append(f"Left out before transposing: {listing(naming[1:])}.")
    turned = frame.loc[:, filled.any(0) & ~frame.columns.isin(naming)].T
    turned = turned.set_axis(list(frame[naming[0]]) if naming else [""] * len(frame), axis=1)
    if headed:
        turned.insert(0, "index", turned.index, allow_duplicates=True)
    return turned.set_axis(_distinct_names(turned.columns), axis=1)


def _counters(values: np.ndarray, columns: list[str]) -> list[str]:
    """The columns that number the rows instead of measuring them."""
    head = np.sort(values[:20].astype(np.float64), 0)
    plausible = ((head == head.round()) | np.isnan(head)).all(0) & (head[1:] != head[:-1]).all(0)
    return [
        name
        for i, name in enumerate(columns)
        if (plausible[i] or name == "index") and _is_counter(values[:, i].astype(np.float64), name, i == 0)
    ]


def _is_counter(column: np.ndarray, name: str, first: bool) -> bool:
    column = column[~np.isnan(column)]
    if len(column) < 2 or (column != column.round()).any():
        return False
    steps = np.diff(np.sort(column))
    if _IDENTIFIER.fullmatch(name):
        # The index of frames that were joined repeats itself.
        return name == "index" or bool(steps.all())
    # Among thousands of short columns of counts, a few run consecutively by chance.
    consecutive = (steps == 1).all() and (first or len(column) >= 20)
    return bool(consecutive or (first and len(column) >= 10 and (np.diff(column) > 0).all()))


def _distinct_names(names: Sequence[object] | pd.Index) -> list[str]:
    """Names as text. A column without one goes by its position from 1, and a repeat gets a suffix."""
    distinct: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for i, given in enumerate(names):
        name = base = " ".join(str(given).split()) or str(i + 1)
        while name in distinct:
            repeats[base] += 1
            name = f"{base}.{repeats[base]}"
        distinct[name] = None
    return list(distinct)


def _find(name: str, columns: list[str]) -> str:
    """The column with this name, or at this position from 1."""
    if name in columns:
        return name
    if name.isdecimal() and 1 <= int(name) <= len(columns):
        return columns[int(name) - 1]
    raise ValueError(f"There is no column {name!r}. The columns are {listing(columns, 12)}.")


def _select(patterns: Sequence[str], columns: list[str]) -> np.ndarray:
    chosen = np.zeros(len(columns), bool)
    for pattern in (part for item in patterns for part in ([item] if item in columns else item.split(","))):
        pattern = pattern.strip()
        if pattern not in columns and any(matches := [fnmatchcase(name, pattern) for name in columns]):
            chosen |= matches
            continue
        first, colon, last = (pattern, "", "") if pattern in columns else pattern.partition(":")
        ends = (first or columns[0], last or columns[-1]) if colon else (first, first)
        low, high = sorted(columns.index(_find(end, columns)) for end in ends)
        chosen[low : high + 1] = True
    return chosen


def _wanted(columns: list[str], options: ReadOptions) -> np.ndarray:
    """``(columns,)`` mask of what ``--columns`` takes and ``--exclude`` leaves."""
    taken = _select(options.columns, columns) if options.columns else np.ones(len(columns), bool)
    return taken & ~_select(options.exclude, columns)
