"""One reader for each file format. None of them unpickles."""

import gzip
import io
import pickle
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchid.io.columns import from_array, from_frame
from torchid.io.delimited import read_delimited
from torchid.io.table import ReadOptions, Table, listing


def read(path: Path, options: ReadOptions) -> Table:
    """Read a data file. Its ending chooses the format; any that is not listed here is delimited text."""
    if not path.is_file():
        raise ValueError("This is a folder, not a file." if path.is_dir() else "There is no such file.")
    reader, module, extra = _FORMATS.get(path.suffix.lower(), (_text, None, None))
    if module and not find_spec(module):
        raise ValueError(f"Reading {path.suffix} files needs torchid's '{extra}' extra: pip install {module}")
    try:
        return reader(path, options)
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # Each library fails on a damaged file in its own way.
        raise ValueError(f"The file can't be read as {path.suffix or 'text'}: {error}") from error


def _text(path: Path, options: ReadOptions) -> Table:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    notes: list[str] = []
    try:
        with opener(path, "rt", encoding=options.encoding) as file:
            return from_frame(*read_delimited(file, options, notes), notes)
    except UnicodeError:
        raise ValueError(
            f"The file is not text in {options.encoding.removesuffix('-sig')}. Save it as UTF-8, or name its "
            "encoding (--encoding cp1252, utf-16, ...). "
            f"Other formats go by their ending: {', '.join(_FORMATS)}."
        ) from None


def _excel(path: Path, options: ReadOptions) -> Table:
    with pd.ExcelFile(path, engine="openpyxl") as book:
        visible = [sheet for sheet in book.book.worksheets if sheet.sheet_state == "visible"]
        largest = max(visible, key=lambda sheet: (sheet.max_row or 0) * (sheet.max_column or 0))
        sheets = book.sheet_names
        sheet = _choose(options.key, sheets, [largest.title], "sheet")
        cells = pd.read_excel(book, sheet, header=None, dtype=object, keep_default_na=False)
    notes = [f"Read sheet {sheet!r} of {listing(sheets)}; --key chooses another."] if len(sheets) > 1 else []
    # A sheet has the titles, headers and empty rows of a text file, so it takes the same way in.
    text = io.StringIO(cells.to_csv(header=False, index=False, lineterminator="\n"))
    return from_frame(*read_delimited(text, replace(options, sep=","), notes), notes)


def _parquet(path: Path, options: ReadOptions) -> Table:
    frame = pd.read_parquet(path)
    if frame.empty:
        raise ValueError("The file is empty.")
    if not isinstance(frame.index, pd.RangeIndex):
        frame = frame.reset_index(
            names=[name or "index" for name in frame.index.names], allow_duplicates=True
        )
    nested = {name: cell for name, cell in frame.iloc[0].items() if isinstance(cell, np.ndarray | dict)}
    vectors = [name for name, cell in nested.items() if np.asarray(cell).dtype.kind == "f"]
    rest = frame.drop(columns=list(nested))
    if vectors or options.key:
        key = _choose(options.key, vectors, vectors, "column of vectors")
        return from_array(np.stack(list(frame[key])), None, rest, options, [])
    return from_frame(rest.set_axis(range(1, len(frame) + 1)), options, [])


def _npy(path: Path, options: ReadOptions) -> Table:
    values = np.lib.format.open_memmap(path, mode="r")
    if values.dtype.names:
        return from_frame(pd.DataFrame(values, index=range(1, len(values) + 1)), options, [])
    return from_array(values, None, pd.DataFrame(), options, [])


def _npz(path: Path, options: ReadOptions) -> Table:
    arrays = {}
    notes: list[str] = []
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        if {"format", "shape", "data"} <= set(archive):
            import scipy.sparse

            return _from_arrays({"X": scipy.sparse.load_npz(path)}, options, notes)
        for name in archive:
            try:
                arrays[name] = archive[name]
            except ValueError as error:
                notes.append(f"Skipped the array {name!r}: {error}.")
    return _from_arrays(arrays, options, notes)


def _torch(path: Path, options: ReadOptions) -> Table:
    import torch

    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            "The file is damaged, or holds more than tensors and would need unpickling."
        ) from None
    if isinstance(content, list | tuple):
        content = {f"item{i}": item for i, item in enumerate(content)}
    return _from_arrays(content if isinstance(content, dict) else {"X": content}, options, [])


def _safetensors(path: Path, options: ReadOptions) -> Table:
    from safetensors.torch import load_file

    return _from_arrays(load_file(path), options, [])


def _h5ad(path: Path, options: ReadOptions) -> Table:
    import anndata

    data = anndata.read_h5ad(path)
    matrices = {"X": data.X, **data.layers, **data.obsm}
    # scanpy's tools also work on the principal components where there are any.
    key = _choose(options.key, list(matrices), ["X_pca" if "X_pca" in matrices else "X"], "matrix")
    notes = (
        [f"Read {key!r} of {listing(list(matrices))}; --key chooses another."] if len(matrices) > 1 else []
    )
    columns = None if key in data.obsm else list(data.var_names)
    cells = data.obs.reset_index(names="obs_names", allow_duplicates=True)
    return from_array(_numpy(matrices[key]), columns, cells, options, notes)


def _from_arrays(arrays: Mapping[Any, Any], options: ReadOptions, notes: list[str]) -> Table:
    """One matrix of a collection, with the vectors and lists that have a value for each of its points."""
    named = {str(name): item for name, item in arrays.items() if hasattr(item, "ndim") or type(item) is list}
    matrices = [name for name, item in named.items() if getattr(item, "ndim", 1) > 1] or list(named)
    if not matrices:
        raise ValueError(" ".join(["The file holds no array of numbers.", *notes]))
    key = _choose(options.key, list(named), ["X"] if "X" in matrices else matrices, "array")
    if len(matrices) > 1:
        notes.append(f"Read {key!r} of {listing(matrices)}; --key chooses another.")
    values = _numpy(named.pop(key))
    length = values.shape[-1:] if options.transpose else values.shape[:1]
    vectors = {name: _numpy(item) for name, item in named.items() if name not in matrices}
    extras = pd.DataFrame({name: item for name, item in vectors.items() if item.shape == length})
    return from_array(values, None, extras, options, notes)


def _numpy(values: Any) -> np.ndarray:
    if isinstance(values, np.ndarray | list):
        return np.asarray(values)
    from torchid.inputs import as_tensor, float_type

    tensor = as_tensor(values).detach()
    return (tensor.to(float_type(tensor.dtype)) if tensor.is_floating_point() else tensor).numpy()


def _choose(key: str | None, names: list[Any], defaults: list[Any], what: str) -> Any:
    if key in names or (key is None and len(defaults) == 1):
        return key or defaults[0]
    problem = f"The file has more than one {what}" if key is None else f"The file has no {what} {key!r}"
    raise ValueError(f"{problem}. Choose one with --key: {listing(names, 12) or 'it has none'}.")


# Ending: (reader, the package that it needs, the extra that brings that package).
_FORMATS = {
    ".npy": (_npy, None, None),
    ".npz": (_npz, None, None),
    ".pt": (_torch, None, None),
    ".pth": (_torch, None, None),
    ".parquet": (_parquet, "pyarrow", "parquet"),
    ".xlsx": (_excel, "openpyxl", "excel"),
    ".xlsm": (_excel, "openpyxl", "excel"),
    ".safetensors": (_safetensors, "safetensors", "safetensors"),
    ".h5ad": (_h5ad, "anndata", "anndata"),
}
