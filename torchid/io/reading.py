"""`read`: the choice of a reader by the file's ending, under any compression."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pandas.io.common import get_handle

from torchid.io import arrays, records, single_cell, text
from torchid.io.labels import join_sheet, with_labels
from torchid.io.table import ReadOptions, Table, listing

_READERS: dict[str, Callable[[Path, ReadOptions], Table]] = {
    ending: reader
    for reader, endings in {
        text.read_text: "csv tsv txt dat vec json jsonl ndjson",
        arrays.read_npy: "npy",
        arrays.read_npz: "npz",
        arrays.read_torch: "pt pth",
        arrays.read_safetensors: "safetensors",
        arrays.read_matlab: "mat",
        arrays.read_vecs: "fvecs ivecs bvecs",
        single_cell.read_hdf5: "h5 hdf5 h5ad",
        single_cell.read_matrix_market: "mtx",
        records.read_parquet: "parquet pq",
        records.read_feather: "feather arrow",
        records.read_excel: "xlsx xlsm",
    }.items()
    for ending in endings.split()
}
FORMATS = tuple(_READERS)
"""The endings that name a format."""
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zip", ".zst")


def read(
    path: str | os.PathLike[str],
    *,
    label: str | None = None,
    columns: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    transpose: bool = False,
    key: str | None = None,
    groups: str | None = None,
    metadata: str | os.PathLike[str] | None = None,
    format: str | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    missing: str | Sequence[str] = (),
    encoding: str | None = None,
) -> Table:
    """Read a data file as the ``torchid`` command does.

    Every row and column is used, or accounted for in the table's ``notes`` and ``unused``. Nothing is
    unpickled. Messages name the options as the command spells them: ``--key`` is ``key``.

    Parameters
    ----------
    path : path-like
        A file, compressed or not; a folder written by Cell Ranger; or ``"-"`` for standard input.
    label : str, optional
        The column of classes, of the file or of the sample sheet. By default it is recognised.
    columns, exclude : str or sequence of str
        The features to take and to leave out: names, positions from 1, ranges (``"3:10"``) and patterns
        (``"gene*"``), with commas between.
    transpose : bool, default=False
        Whether the file has a column for each point. 10x and GEO files are always read so.
    key : str, optional
        The array, sheet or column of vectors to read from a file that has several.
    groups : str, optional
        A column that names each point's subject or clip. It is kept among the annotations, as no feature.
    metadata : path-like, optional
        A sample sheet, joined to the points by name.
    format : str, optional
        The ending that the file should have, such as ``"npy"``. An unknown ending is read as text.
    sep, decimal : str, optional
        The separator and the decimal mark of delimited text. By default they are found.
    header : bool, optional
        Whether a first row of numbers names the columns. By default that is recognised.
    missing : str or sequence of str
        Cells to read as gaps, besides the usual ones.
    encoding : str, optional
        That of a text file, if it is neither Unicode nor Windows-1252.

    Returns
    -------
    Table

    Raises
    ------
    ValueError
        If the file is absent, damaged, ambiguous or of an unknown format.

    Examples
    --------
    >>> from pathlib import Path
    >>> from torchid.io import read
    >>> _ = Path("trees.csv").write_text("height;girth;species\\n21,5;0,8;oak\\n30,1;1,1;ash\\n")
    >>> table = read("trees.csv", label="species")
    >>> table.values
    array([[21.5,  0.8],
           [30.1,  1.1]])
    >>> table.labels.tolist()
    ['oak', 'ash']
    """
    columns, exclude, missing = ([x] if isinstance(x, str) else x for x in (columns, exclude, missing))
    options = ReadOptions(
        label, columns, exclude, transpose, key, sep, decimal, header, missing, encoding, groups
    )
    if format is not None and format not in FORMATS:
        raise ValueError(f"The format {format!r} is unknown. The formats are {', '.join(FORMATS)}.")
    path = Path(path)
    if path.is_dir():
        path = single_cell.matrix_in(path)
    with _plain_file(path, format) as file:
        ending = file.name.lower().removesuffix(".gz").rpartition(".")[2]
        table = _READERS.get(ending, text.read_text)(file, options)
    if metadata is not None:
        try:
            with _plain_file(Path(metadata), None) as file:
                join_sheet(table, records.read_sheet(file, ReadOptions(encoding=encoding, notes=table.notes)))
        except ValueError as error:
            raise ValueError(f"The sample sheet {metadata}: {error}") from error
    if groups is not None and groups not in table.annotations:
        known = listing([*table.annotations, *table.columns], 12)
        raise ValueError(f"There is no column {groups!r}. The columns are {known}.")
    return with_labels(table, label, groups)


@contextmanager
def _plain_file(path: Path, format: str | None) -> Iterator[Path]:
    """A regular, unpacked file whose ending names its format. Any failure to read it is a ValueError."""
    standard_input = str(path) == "-"
    if not (standard_input or path.exists()):
        raise ValueError("There is no such file.")
    packed = path.suffix.lower() in _COMPRESSIONS
    ending = f".{format}" if format else Path(path.stem if packed else path.name).suffix
    try:
        # SciPy unpacks Matrix Market itself, and such a file must stay beside its barcodes and genes.
        if not standard_input and path.is_file() and (ending == path.suffix or path.name.endswith(".mtx.gz")):
            yield path
        else:
            with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                source = sys.stdin.buffer if standard_input else path.absolute()
                copy = Path(folder, f"input{ending}")
                with (
                    get_handle(source, "rb", compression="infer", is_text=False) as opened,
                    copy.open("wb") as out,
                ):
                    shutil.copyfileobj(opened.handle, out)
                yield copy
    except MemoryError:
        raise
    except ValueError as error:
        # Raised again from here, so that the command tells a library's complaint from a fault of ours.
        raise ValueError(str(error)) from error
    except ModuleNotFoundError as error:
        raise ValueError(f"Reading {ending} files needs a package: pip install {error.name}") from error
    except Exception as error:  # Each library fails on a damaged file in its own way.
        raise ValueError(f"The file can't be read as {ending or 'text'}: {error}") from error
