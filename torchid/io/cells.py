"""From bytes to text, and what counts as a number, or a gap, in a cell of it."""

import re
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes

from torchid.io.table import ReadOptions

_GAPS = ("", "NA", "N/A", "n/a", "na", "#N/A", "<NA>", "NaN", "nan", "NAN", "-nan", "NULL", "null", "None")
_NUMBER = r"[-+\u2212]?(?:\d[\d.,'\u00a0\u202f]*(?<!,)|[.,]\d+)(?:[eE][-+]?\d+)?"
_DATE = r"\d+\.\d\d?\.\d+$"
NUMBER = re.compile(rf"(?!{_DATE}){_NUMBER}|[-+]?inf(?:inity)?", re.IGNORECASE)
"""A number with either decimal mark, its digits grouped or not."""
QUANTITY = re.compile(
    rf"['(<>]?-?[$€£¥]? ?(?:{NUMBER.pattern})(?: \d{{3}}[\d.,]*)* ?[-%$€£)]?", re.IGNORECASE
)
"""The same, dressed as a spreadsheet may show it. A column of these is numeric, readable or not."""


_TRUTH = {"true": "1", "false": "0"}
# What Excel writes in the West. Among all encodings, a few accents in a table of numbers point anywhere.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def decode(path: Path, options: ReadOptions) -> str:
    """The text of a file, with every line ending in ``\\n``."""
    raw = path.read_bytes()
    if options.encoding:
        text = raw.decode(options.encoding)
    else:
        # Tables are not prose, so no reading is refused for looking odd: the first that fits is taken.
        fitting = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=np.inf)
        found = min(fitting, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
        text = "\0" if found is None else str(found)
        if found is not None and found.encoding == "cp1252" and not raw.isascii():
            options.notes.append("The text was read as Windows-1252; --encoding names another.")
    if "\0" in text:
        raise ValueError(
            "The format is unknown: the file is not text in Unicode or Windows-1252 (it has NUL or undefined "
            "bytes), and its ending names no other format. Name one with --format, or pass --encoding."
        )
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def as_text(column: pd.Series) -> pd.Series:
    """Cells as names: text without padding, in one Unicode form, or None where there is none."""
    codes, distinct = pd.factorize(column)
    spelled = (
        f"{x:.15g}"
        if isinstance(x, float)
        else x.decode(errors="replace")
        if isinstance(x, bytes)
        else str(x)
        for x in distinct
    )
    # The code of a missing cell, -1, points at the None added here.
    words = np.array(
        [*(normalize("NFC", cell.replace("\u00a0", " ").strip()) or None for cell in spelled), None],
        dtype=object,
    )
    return pd.Series(words[codes], dtype=object, name=column.name)


def gap_marks(options: ReadOptions) -> list[str]:
    """The cells that stand for a missing value."""
    return [*_GAPS, *options.missing]


def parse_cells(frame: pd.DataFrame, options: ReadOptions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Numbers from columns of text.

    Returns the ``(rows, columns)`` values, NaN where there is none; a mask of the same shape of the cells
    that are neither a number nor a gap; and a ``(columns,)`` mask of the columns that mostly hold numbers.
    """
    codes, distinct = pd.factorize(frame.to_numpy(object).ravel())
    # Each distinct cell is read once. The code of a missing one, -1, points at the empty cell added here.
    cells = pd.Series([*(str(cell).strip() for cell in distinct), ""], dtype=object)
    gap = cells.isin(gap_marks(options)).to_numpy()
    plain = cells.map(lambda cell: _TRUTH.get(cell.lower(), cell)).str.replace("\u2212", "-")
    if options.decimal == ",":
        plain = plain.str.translate(str.maketrans(",.", ".,"))
    values = pd.to_numeric(plain.mask(gap), errors="coerce").to_numpy(np.float64)
    bad = np.isnan(values) & ~gap
    text = bad.copy()
    text[bad] = [not QUANTITY.fullmatch(cell) for cell in cells[bad]]
    codes = codes.reshape(frame.shape)
    return values[codes], bad[codes], 2 * text[codes].sum(0) <= (~gap)[codes].sum(0)
