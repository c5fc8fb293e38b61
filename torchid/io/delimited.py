"""Delimited text. Its first lines give the separator, the decimal mark and the header; pandas reads it."""

import csv
import io
import re
import warnings
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pandas as pd

from torchid.io.cells import NUMBER, QUANTITY, gap_marks
from torchid.io.table import ReadOptions, count

_SAMPLE_LINES, _FEWEST_LINES = 200, 20
_SAMPLE_CHARACTERS = 200_000
_SPACE = " "
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_INTEGER = re.compile(r"[-+]?\d+")

Rows = dict[int, list[str]]
"""The cells of the sampled rows that have any, by position in the file."""


def read_delimited(text: str, options: ReadOptions) -> tuple[pd.DataFrame, ReadOptions]:
    """The cells under the header, indexed by their row in the file, and the options with the decimal mark.

    Columns that pandas could not read as numbers hold the file's text.
    """
    lines = _first_lines(text)
    sep = options.sep or max(["\t", ";", ",", "|", _SPACE], key=lambda sep: _fit(lines, sep))
    if '"' in text:
        text = "".join(_without_stray_quotes(_LINE.findall(text), sep))
    rows = _split(_first_lines(text), sep)
    if not rows:
        raise ValueError("The file is empty.")
    start, names, numeric = _layout(rows, options)
    body = [row for at, row in rows.items() if at >= start]
    options = replace(options, decimal=options.decimal or _decimal_mark(body, numeric, sep))

    width = max(len(names), *map(len, body), 0) + 1
    words = [i for i in range(width) if i not in numeric or names[i] == options.label]
    # Spaces can't hold an empty cell, so there one marks a short row, and must stay visible.
    gaps = [mark for mark in gap_marks(options) if mark or sep != _SPACE]
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        frame = pd.read_csv(
            io.BytesIO(text.encode(errors="replace")),
            sep=r"\s+" if sep == _SPACE else sep,
            decimal=options.decimal or ".",
            header=None,
            names=range(width),
            skiprows=start,
            skip_blank_lines=False,
            skipinitialspace=True,
            converters=dict.fromkeys(words, str.strip),
            keep_default_na=False,
            na_values=dict.fromkeys(numeric.difference(words), gaps),
        )
    frame.index = pd.RangeIndex(start + 1, start + 1 + len(frame))
    _check_widths(frame, len(names), sep)
    return frame.iloc[:, : len(names)].set_axis(names, axis=1), options


def _first_lines(text: str) -> list[str]:
    """Enough lines to show the layout. Empty ones don't count."""
    lines, filled = [], 0
    for line in _LINE.finditer(text):
        lines.append(line[0])
        filled += bool(line[0].strip())
        if filled >= (_FEWEST_LINES if line.end() > _SAMPLE_CHARACTERS else _SAMPLE_LINES):
            break
    return lines


def _without_stray_quotes(lines: list[str], sep: str) -> list[str]:
    """Make text of a quotation mark that would open a cell of several lines, where each is a whole row."""

    def cells(line: str) -> list[str]:
        return line.strip(" \t\n").split(sep) if sep == _SPACE else line.rstrip("\n").split(sep)

    def shape(line: str) -> tuple[int, bool]:
        filled = [cell for cell in cells(line) if cell or sep != _SPACE]
        return len(filled), 2 * sum(bool(NUMBER.fullmatch(cell.strip())) for cell in filled) >= len(
            filled
        ) > 1

    lines, inside = list(lines), False
    for at, line in enumerate(lines):
        if line.count('"') % 2 == 0:
            continue
        other = lines[at + 1] if at + 1 < len(lines) and lines[at + 1].strip() else lines[at - 1]
        if not inside and shape(line)[1] and shape(line) == shape(other):
            quoted = ('"{}"'.format(cell.replace('"', '""')) if '"' in cell else cell for cell in cells(line))
            lines[at] = sep.join(quoted) + "\n"
        else:
            inside = not inside
    return lines


def _split(lines: list[str], sep: str) -> Rows:
    # numpy.savetxt writes its header as a comment.
    lines = [re.sub(r"^# +(?![-\d.])", "", line) for line in lines]
    if sep == _SPACE:
        lines = [line.replace("\t", _SPACE).strip() + "\n" for line in lines]
    rows = ([cell.strip() for cell in row] for row in csv.reader(lines, delimiter=sep, skipinitialspace=True))
    return {at: row for at, row in enumerate(rows) if any(row)}


def _fit(lines: list[str], sep: str) -> float:
    """How many characters of the rows that ``sep`` splits end up in numbers."""
    try:
        rows = [row for row in _split(_without_stray_quotes(lines, sep), sep).values() if len(row) > 1]
    except csv.Error:  # A wide row is one cell too long for the csv module under the wrong separator.
        return -1
    score = sum(len(cell) for row in rows for cell in row if NUMBER.fullmatch(cell))
    if 2 * len(rows) < sum(bool(line.strip()) for line in lines):
        return score / 1e9
    # Spaces also occur inside cells and beside other separators, so they must win clearly.
    return score / 2 if sep == _SPACE else score


def _filled_width(row: list[str]) -> int:
    return max(i for i, cell in enumerate(row) if cell) + 1


def _layout(rows: Rows, options: ReadOptions) -> tuple[int, list[str], set[int]]:
    """Where the data start, the columns' names (empty if they have none), and which look numeric."""
    gaps = set(gap_marks(options))
    numbers = {at: {i for i, cell in enumerate(row) if QUANTITY.fullmatch(cell)} for at, row in rows.items()}
    data = [at for at in rows if numbers[at]]
    if not data:
        raise ValueError(
            "The first rows hold no numbers, so the format is unknown. "
            "If it is a table, give its separator with --sep."
        )
    width = Counter(len(rows[at]) for at in reversed(data)).most_common(1)[0][0]
    votes = Counter(i for at in data for i in numbers[at])
    filled = Counter(i for at in data for i, cell in enumerate(rows[at]) if cell not in gaps)
    numeric = {i for i in range(width) if votes[i] and 2 * votes[i] >= filled[i]}

    def words(at: int) -> int:
        return sum(rows[at][i] not in gaps for i in numeric - numbers[at] if i < len(rows[at]))

    first = next((at for at in data if 2 * len(numbers[at] & numeric) > len(numeric)), data[0])
    above = [at for at in rows if at < first]
    headers = [at for at in above if len(rows[at]) >= width - 1 and 2 * words(at) >= max(1, len(numeric))]
    header = min(headers, key=lambda at: (abs(len(rows[at]) - width), -words(at)), default=None)
    if header is None and options.header is not False:
        below = [rows[at] for at in data if at > first]
        if options.header or _is_numeric_header(rows[first], below, numeric):
            header = first
            options.notes.append(
                f"Row {first + 1} was read as the header. If it holds data, pass --no-header."
            )
    # Rows with many gaps may come before the first full one.
    sparse = (at for at in above if at > (-1 if header is None else header) and len(rows[at]) >= width)
    start = next((at for at in sparse if numbers[at] and not words(at)), first + (header == first))
    if skipped := [at for at in above if at < start and at != header]:
        options.notes.append(
            f"Skipped {count(len(skipped), 'row')} above the data, starting {rows[skipped[0]][0]!r}."
        )

    names = [] if header is None or options.header is False else rows[header]
    if names and len(names) == width - 1 and any(_filled_width(rows[at]) == width for at in data):
        if width == 2 and all(_INTEGER.fullmatch(cell) for cell in rows[first]) and not options.sep:
            raise ValueError("One name heads two columns. For decimal commas, pass --sep ';' --decimal ','.")
        names = ["", *names]  # R leaves the column of row names out of the header.
    return start, names + [""] * (width - len(names)), numeric


def _is_numeric_header(row: list[str], below: list[list[str]], numeric: set[int]) -> bool:
    """Whether a first row of numbers names the columns: 0, 1, 2, ..., years or wavelengths."""

    def cells(row: list[str]) -> list[str]:
        return [cell for i, cell in enumerate(row) if i in numeric and NUMBER.fullmatch(cell)]

    def rises(row: list[str]) -> bool:
        values = pd.to_numeric([cell.replace(",", ".") for cell in cells(row)], errors="coerce")
        return len(values) > 1 and all(a < b for a, b in pairwise(values))

    def whole(row: list[str]) -> bool:
        return all(map(_INTEGER.fullmatch, cells(row)))

    if len(below) < 2 or not rises(row):
        return False
    names = cells(row)
    counts = any(names == [str(i + origin) for i in range(len(names))] for origin in (0, 1))
    return (
        (counts and (len(names) >= 4 or not row[0]))
        or (whole(row) and not any(map(whole, below)))
        or (len(names) >= 8 and not any(map(rises, below)))
    )


def _decimal_mark(body: list[list[str]], numeric: set[int], sep: str) -> str:
    if sep != ";" and not any("," in "".join(row) for row in body):
        return "."
    cells = [cell for row in body for i, cell in enumerate(row) if i in numeric and NUMBER.fullmatch(cell)]
    marked = [cell for cell in cells if "." in cell or "," in cell]
    # 1,234 and 1.234 may each be a fraction or a thousand; other numbers show which mark is the decimal one.
    clear = Counter(max(".,", key=cell.rfind) for cell in marked if not _GROUPED.fullmatch(cell))
    if clear:
        return clear.most_common(1)[0][0]
    if doubt := next((cell for cell in marked if "," in cell or sep == ";"), None):
        raise ValueError(
            f"{doubt!r} may hold a decimal mark or a thousands separator. "
            "Name the decimal mark with --decimal, and save the numbers without thousands separators."
        )
    return "."


def _check_widths(frame: pd.DataFrame, width: int, sep: str) -> None:
    """Refuse a row of numbers whose cells may have slipped into other columns."""
    wrong = (frame.iloc[:, width:] != "").any(axis=1)
    if sep == _SPACE:
        wrong |= frame[width - 1] == ""
    for at, row in frame[wrong].iterrows():
        cells = [str(cell) for cell in row if cell != "" and not pd.isna(cell)]
        if cells and 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in cells) > len(cells):
            raise ValueError(f"Row {at} has {count(len(cells), 'cell')}, but the table has {width} columns.")
