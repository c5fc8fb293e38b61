"""Files of typed columns: Parquet, Feather, JSON and Excel. And sample sheets, which need hold no number."""

import io
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchid.io.cells import decode
from torchid.io.columns import distinct_names, from_array, from_frame
from torchid.io.delimited import read_delimited
from torchid.io.table import ReadOptions, Table, listing


def read_parquet(path: Path, options: ReadOptions) -> Table:
    """A table, or its column of vectors."""
    return from_records(_with_index(pd.read_parquet(path, engine="pyarrow")), options)


def read_feather(path: Path, options: ReadOptions) -> Table:
    """A table, or its column of vectors."""
    return from_records(_with_index(pd.read_feather(path)), options)


def read_excel(path: Path, options: ReadOptions) -> Table:
    """A sheet has the titles, headers and empty rows of a text file, so it takes the same way in."""
    return from_frame(*read_delimited(_sheet_as_text(path, options), replace(options, sep=",")))


def read_sheet(path: Path, options: ReadOptions) -> pd.DataFrame:
    """The cells of a sample sheet, under its header."""
    ending = path.suffix.lower()
    if ending in (".parquet", ".feather"):
        return _with_index(pd.read_parquet(path) if ending == ".parquet" else pd.read_feather(path))
    return headed_cells(
        _sheet_as_text(path, options) if ending in (".xlsx", ".xlsm") else decode(path, options)
    )


def headed_cells(text: str) -> pd.DataFrame:
    """The cells, as text, of a plain table whose first row is its header."""
    sep = max(",\t;|", key=text.lstrip().partition("\n")[0].count)
    return _with_index(pd.read_csv(io.StringIO(text), sep=sep, dtype=str, keep_default_na=False))


def from_json(text: str, options: ReadOptions) -> Table:
    """One JSON value, or one on each line: rows as arrays or records, or an object of columns."""
    decoder, end = json.JSONDecoder(), 0
    values: list[tuple[Any, int]] = []
    for line in text.split("\n"):
        # A line that starts inside the last value belongs to it.
        start, end = end + len(line) - len(line.lstrip()), end + len(line) + 1
        if line.strip() and (not values or start >= values[-1][1]):
            values.append(decoder.raw_decode(text, start))
            if text[values[-1][1] : end].strip():
                raise json.JSONDecodeError("Extra data", text, values[-1][1])
    content = values[0][0] if len(values) == 1 else [value for value, _ in values]
    if isinstance(content, dict):
        return from_records(_with_index(_object_as_frame(content, options)), options)
    if all(isinstance(row, dict) for row in content):
        return from_records(_with_index(pd.json_normalize(content)), options)
    rows = [row if isinstance(row, list) else [row] for row in content]
    if uneven := [i for i, row in enumerate(rows) if len(row) != len(rows[0])]:
        raise ValueError(
            f"Row {uneven[0] + 1} has {len(rows[uneven[0]])} values, and row 1 has {len(rows[0])}."
        )
    return from_records(_with_index(pd.DataFrame(rows, columns=[""] * len(rows[0]))), options)


def _object_as_frame(content: dict[str, Any], options: ReadOptions) -> pd.DataFrame:
    if "columns" in content and "data" in content:
        return pd.DataFrame(content["data"], content.get("index"), content["columns"])
    filled = {name: item for name, item in content.items() if isinstance(item, list | dict) and item}
    if tables := [
        name for name, item in filled.items() if isinstance(item, list) and isinstance(item[0], dict)
    ]:
        kept = [options.choose(tables, tables, "list of records")]
        frame = pd.json_normalize(filled[kept[0]])
    else:
        longest = max(map(len, filled.values()), default=0)
        kept = [name for name, item in filled.items() if len(item) == longest]
        frame = pd.DataFrame({name: filled[name] for name in kept})
        if len(kept) > longest and not options.transpose:
            options.notes.append(
                "The object's keys were read as columns. If they name points, pass --transpose."
            )
    if others := [name for name in content if name not in kept]:
        options.notes.append(f"Skipped what has no value for each point: {listing(others)}.")
    return frame


def from_records(frame: pd.DataFrame, options: ReadOptions) -> Table:
    """A table from the column of vectors, if there is one and ``columns`` names no others."""
    if frame.empty:
        raise ValueError("The file is empty.")
    cells = frame.set_axis(distinct_names(frame.columns), axis=1)
    firsts = {name: x.dropna().iloc[:1].tolist() for name, x in cells.items() if x.dtype == object}
    nested = {
        str(name): x[0] for name, x in firsts.items() if x and isinstance(x[0], np.ndarray | list | dict)
    }
    kinds = {name: pd.Series(cell).dtype.kind for name, cell in nested.items() if _is_flat(cell)}
    # Beside embeddings, lists of whole numbers are token ids or masks.
    fractions = [name for name, kind in kinds.items() if kind == "f"]
    vectors = [name for name, kind in kinds.items() if kind in "biuf"]
    defaults = fractions or [name for name in vectors if cells[name].dropna().map(len).nunique() == 1]
    rest = frame.loc[:, ~cells.columns.isin(nested)]
    scalars_named = any(name in cells for item in options.columns for name in item.split(","))
    if (defaults or options.key in vectors) and not scalars_named:
        key = options.choose(vectors, defaults, "column of vectors")
        table = from_array(_stacked(cells[key]), None, cells.drop(columns=list(nested)), options, {})
        table.unused |= dict.fromkeys(cells.columns.drop(key), "beside the vectors")
    else:
        table = from_frame(rest, options)
        table.unused |= dict.fromkeys(nested, "lists or records")
    return table


def _is_flat(cell: Any) -> bool:
    return not isinstance(cell, dict) and len(cell) > 0 and np.ndim(cell[0]) == 0


def _stacked(column: pd.Series) -> np.ndarray:
    """The ``(rows, length)`` vectors. A missing one is a row of gaps."""
    present = column.dropna()
    lengths = present.map(np.size)
    if (uneven := lengths != (length := lengths.mode()[0])).any():
        row = uneven.idxmax()
        raise ValueError(
            f"Row {row}, column {column.name!r} has {lengths[row]} values, and most have {length}."
        )
    vectors = np.array(present.tolist())
    vectors = vectors.astype(np.float64) if vectors.dtype == object else vectors
    if len(present) == len(column):
        return vectors
    values = np.full((len(column), length), np.nan, np.result_type(vectors, np.float32))
    values[column.notna()] = vectors
    return values


def _with_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Turn a saved index into columns, and number the rows from 1."""
    if not isinstance(frame.index, pd.RangeIndex):
        frame = frame.reset_index(
            names=[name or "index" for name in frame.index.names], allow_duplicates=True
        )
    return frame.set_axis(range(1, len(frame) + 1))


def _sheet_as_text(path: Path, options: ReadOptions) -> str:
    with pd.ExcelFile(path, engine="openpyxl") as book:
        visible = [sheet for sheet in book.book.worksheets if sheet.sheet_state == "visible"]
        largest = max(visible, key=lambda sheet: (sheet.max_row or 0) * (sheet.max_column or 0))
        sheet = options.choose(list(map(str, book.sheet_names)), [largest.title], "sheet")
        cells = pd.read_excel(book, sheet, header=None, dtype=object, keep_default_na=False)
    return cells.to_csv(header=False, index=False, lineterminator="\n")
