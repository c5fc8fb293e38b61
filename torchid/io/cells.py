"""What counts as a number, or a gap, in a cell of text."""

import re

import numpy as np
import pandas as pd

from torchid.io.table import ReadOptions

_GAPS = ("", "NA", "N/A", "n/a", "na", "#N/A", "<NA>", "NaN", "nan", "NAN", "-nan", "NULL", "null", "None")
_NUMBER = r"[-+\u2212]?(?:\d[\d.,'\u00a0\u202f]*|[.,]\d+)(?:[eE][-+]?\d+)?"
_DATE = r"\d+\.\d\d?\.\d+$"
NUMBER = re.compile(rf"(?!{_DATE}){_NUMBER}|[-+]?inf(?:inity)?", re.IGNORECASE)
"""A number with either decimal mark, its digits grouped or not."""
QUANTITY = re.compile(
    rf"['(<>]?-?[$€£¥]? ?(?:{NUMBER.pattern})(?: \d{{3}}[\d.,]*)* ?[-%$€£)]?", re.IGNORECASE
)
"""The same, dressed as a spreadsheet may show it. A column of these is numeric, readable or not."""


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
    plain = cells.str.replace("\u2212", "-")
    if options.decimal == ",":
        plain = plain.str.translate(str.maketrans(",.", ".,"))
    values = pd.to_numeric(plain.mask(gap), errors="coerce").to_numpy(np.float64)
    bad = np.isnan(values) & ~gap
    text = bad.copy()
    text[bad] = [not QUANTITY.fullmatch(cell) for cell in cells[bad]]
    codes = codes.reshape(frame.shape)
    return values[codes], bad[codes], 2 * text[codes].sum(0) <= (~gap)[codes].sum(0)
