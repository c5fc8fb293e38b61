"""The role of each column: a feature, the rows' names, or a description of the points."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from torchid.io.cells import as_text, parse_cells
from torchid.io.table import ReadOptions, Table, count, listing

LABEL_NAME = re.compile(
    r"(.*[ _.])?(label|class|target|cluster|group|species|category|(cell)?type)(e?s)?( ?\(.*)?", re.I
)
_IDENTIFIER = re.compile(r"(.*[ _.])?(id|idx|index|no|nr)\.?|row|sample|subject|patient|#|Unnamed: \d+", re.I)
_CLOCK = re.compile(
    r"(time|step|frame|it|iter|iteration|epoch|time_?(step|stamp))([ _]?[(\[].*|_[munpf]?s)?", re.I
)
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.I)
COUNTER, _GROUPS = "a row counter or identifier", "the groups"
# A clock advances by one step in at least this share of the rows, so its runs average five rows or more.
_REGULAR_SHARE = 0.8


def from_frame(
    frame: pd.DataFrame, options: ReadOptions, known: Mapping[str, str] = {}, naming: str | None = None
) -> Table:
    """A table from cells of any type. The index holds the row numbers that errors give.

    ``known`` has the columns that the format says are no features, and ``naming`` the column of names.
    """
    notes = options.notes
    headed = any(name != "" for name in frame.columns)
    if headed and frame.columns[0] == "":
        frame = frame.set_axis(["index", *frame.columns[1:]], axis=1)
    frame = frame.set_axis(distinct_names(frame.columns), axis=1)
    # Without a header, "total" and "mean" are likelier to be words of a vocabulary.
    frame = _without_summary_rows(frame, notes) if headed else frame
    values, bad, numeric = _numbers(frame, options)
    if options.transpose:
        frame = _transposed(frame, values, numeric & (frame.columns != naming), headed, notes)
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

    unused = {columns[i]: "text" for i in np.flatnonzero(~numeric)}
    if not options.columns:
        unused |= {name: why for name, why in known.items() if name in columns}
        unused |= _counter_roles(values, columns, unused)
    unused |= {columns[i]: "empty" for i in np.flatnonzero(empty)}
    table = _assemble(values, columns, unused, frame, options, rows)
    if empty[-1] and columns[-1] == str(len(columns)):
        # A trailing separator makes a last column that nobody meant.
        del table.unused[columns[-1]]
    _refuse_bad_cell(frame, (bad | np.isinf(values)) & np.isin(columns, table.columns))
    return table


def from_array(
    values: Any,
    columns: list[str] | None,
    extras: pd.DataFrame,
    options: ReadOptions,
    known: Mapping[int, str] | None = None,
) -> Table:
    """A table from a dense or sparse matrix, and the ``extras`` that the file has beside it for each point.

    A format that says which columns are no features gives them in ``known``; otherwise counters are sought.
    """
    if values.ndim not in (1, 2) or 0 in values.shape or values.dtype.kind not in "biuf":
        raise ValueError(
            f"The array must hold real numbers in the shape (points, features); it holds {values.dtype} "
            f"in the shape {values.shape}."
        )
    values = values.reshape(values.shape[0], -1)
    if options.transpose:
        values, columns, extras = values.T, None, extras if len(extras) == values.shape[1] else pd.DataFrame()
    sparse, rows = scipy.sparse.issparse(values), np.arange(values.shape[0])
    columns = distinct_names(columns or [""] * values.shape[1])
    unused = {columns[i]: why for i, why in (known or {}).items()}
    if known is None and not (sparse or options.columns):
        unused = _counter_roles(values, columns, unused)
    extras = (
        extras.set_axis(distinct_names(extras.columns), axis=1) if len(extras) else pd.DataFrame(index=rows)
    )
    return _assemble(
        scipy.sparse.csr_array(values) if sparse else values, columns, unused, extras, options, rows
    )


def _assemble(
    values: Any,
    columns: list[str],
    unused: dict[str, str],
    cells: pd.DataFrame,
    options: ReadOptions,
    rows: np.ndarray,
) -> Table:
    """Split the columns into features and annotations. ``cells`` has those that the file holds as cells."""
    position, cells = {name: i for i, name in enumerate(columns)}, cells.reset_index(drop=True)
    unused = dict.fromkeys(np.compress(~_wanted(columns, options), columns).tolist(), "not chosen") | unused
    if not options.columns:
        named = [name for name in cells if name in position and LABEL_NAME.fullmatch(name)]
        unused = dict.fromkeys(named, "named like labels") | unused
    # A label that is neither of these may be in the sample sheet.
    label = options.label
    if label is not None and label not in cells and label.isdecimal() and label not in position:
        label = find_column(label, columns)
    roles = {options.groups: _GROUPS, label: "the labels"}
    unused |= {name: role for name, role in roles.items() if name is not None and name in position}

    features = [name for name in columns if name not in unused]
    if not features:
        raise ValueError(f"No numeric column is left to analyse, of {listing(columns)}.")
    described = {name: column for name, column in cells.items() if name not in position or name in unused}
    for name in (
        name for name, why in unused.items() if why in (COUNTER, _GROUPS, "the labels") and name not in cells
    ):
        column = values[:, [position[name]]]
        described[name] = pd.Series((column.toarray() if scipy.sparse.issparse(column) else column).ravel())
    annotations = pd.DataFrame(
        {x: described[x] for x in described if unused.get(str(x)) != "empty"}, cells.index
    )

    def naming(name: str) -> bool:
        words = unused.get(name, "text") == "text" and annotations[name].dtype.kind != "f"
        spare = name != label and not LABEL_NAME.fullmatch(name) and (words or unused.get(name) == COUNTER)
        return spare and annotations[name].nunique() > len(rows) / 2

    def numbered(name: str) -> bool:
        return annotations[name].dtype.kind != "O" or str(annotations[name].iloc[0]).isdecimal()

    # Words name a point better than its number does.
    names = next(filter(naming, sorted(annotations, key=numbered)), None)
    if names is not None and unused.get(names) == "text":
        unused[names] = "row names"
    return Table(
        values[:, [position[name] for name in features]] if len(features) < len(columns) else values,
        features,
        rows,
        annotations,
        None if names is None else as_text(annotations[names]),
        as_text(annotations[label]) if label in annotations else None,
        {name: unused[name] for name in columns if name in unused},
        options.notes,
    )


def _numbers(frame: pd.DataFrame, options: ReadOptions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`parse_cells` for a frame of which some columns are numbers already."""
    kinds = [dtype.kind for dtype in frame.dtypes]
    numeric = np.isin(kinds, list("biuf"))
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
    return turned.set_axis(distinct_names(turned.columns), axis=1)


def _counter_roles(values: np.ndarray, columns: list[str], unused: dict[str, str]) -> dict[str, str]:
    """The counters, unless nothing else would be left."""
    counters = [name for name in _counters(values, columns) if name not in unused]
    return dict.fromkeys(counters, COUNTER) if len(counters) + len(unused) < len(columns) else {}


def _counters(values: np.ndarray, columns: list[str]) -> list[str]:
    """The columns that number or time the rows instead of measuring them."""
    head = values[:20].astype(np.float64)
    whole = (head == head.round()).all(0) & np.isfinite(head).all(0)
    distinct = (np.diff(np.sort(np.nan_to_num(head), 0), axis=0) != 0).all(0)
    # The coordinates of a grid also count and restart, but they come two or more together.
    alone = whole.sum() == 1
    clocks = [(whole[i] and alone) or bool(_CLOCK.fullmatch(name)) for i, name in enumerate(columns)]
    return [
        name
        for i, name in enumerate(columns)
        if (clocks[i] and _is_clock(values[:, i].astype(np.float64)))
        or (
            ((whole[i] and distinct[i]) or name == "index")
            and _is_counter(values[:, i].astype(np.float64), name, i == 0)
        )
    ]


def _is_clock(column: np.ndarray) -> bool:
    """Whether the column rises by one fixed step, apart from restarts."""
    steps = np.diff(column)
    step = np.median(steps) if len(steps) >= 10 else 0
    return bool(step > 0 and np.isclose(steps, step, rtol=0.01, atol=0).mean() >= _REGULAR_SHARE)


def _is_counter(column: np.ndarray, name: str, first: bool) -> bool:
    column = column[~np.isnan(column)]
    if len(column) < 2 or (column != column.round()).any():
        return False
    steps = np.diff(np.sort(column))
    if _IDENTIFIER.fullmatch(name):
        # The index of frames that were joined repeats itself.
        return name == "index" or bool(steps.all())
    # Among thousands of short columns of counts, a few run consecutively by chance.
    return bool((steps == 1).all() and (first or len(column) >= 20))


def distinct_names(names: Sequence[object] | pd.Index) -> list[str]:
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


def find_column(name: str, columns: list[str]) -> str:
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
        low, high = sorted(columns.index(find_column(end, columns)) for end in ends)
        chosen[low : high + 1] = True
    return chosen


def _wanted(columns: list[str], options: ReadOptions) -> np.ndarray:
    """``(columns,)`` mask of what ``--columns`` takes and ``--exclude`` leaves."""
    taken = _select(options.columns, columns) if options.columns else np.ones(len(columns), bool)
    return taken & ~_select(options.exclude, columns)
