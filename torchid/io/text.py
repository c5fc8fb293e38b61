"""Text files: JSON, the tables of PLUMED, GROMACS and GEO, and delimited text."""

import csv
import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from torchid.io.cells import decode
from torchid.io.columns import COUNTER, distinct_names, from_frame
from torchid.io.delimited import read_delimited
from torchid.io.records import from_json, from_records, headed_cells
from torchid.io.table import ReadOptions, Table, count

_GEO_BEGIN, _GEO_END = "!series_matrix_table_begin", "!series_matrix_table_end"

# It opens as JSON does, and its first line ends as JSON's can, unlike a title such as "[2024] results".
_JSON = re.compile(r'\s*(?=\[\s*[-\d\[{"n]|\{\s*").*?[][{},][ \t]*$', re.M)
_VECTOR = re.compile(r"\[\s*-?\d[-+\deE., ]*,[-+\deE., ]*]")


def read_text(path: Path, options: ReadOptions) -> Table:
    """The content chooses among the kinds of text, since their endings vary and standard input has none."""
    text = decode(path, options)
    named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if named_json or _JSON.match(text):
        try:
            return from_json(text, options)
        except json.JSONDecodeError as error:
            raise ValueError(f"The file is not valid JSON: {error}.") from None
    if text.startswith("#! FIELDS"):
        return _plumed(text, options)
    if _GEO_BEGIN in text:
        return _geo(text, options)
    if text.startswith("%%MatrixMarket"):
        raise ValueError("The file is in the Matrix Market format. Pass --format mtx.")
    if path.suffix.lower() == ".xvg":
        table = read_delimited(
            re.sub(r"^[#@].*", "", text, flags=re.M), replace(options, sep=" ", header=False)
        )
        return from_frame(*table, {"1": COUNTER})
    if re.search(f'"{_VECTOR.pattern}"', "".join(text.split("\n", 2)[1:2])):
        # pandas writes a column of vectors as text.
        cells = headed_cells(text).map(
            lambda cell: json.loads(cell) if _VECTOR.fullmatch(str(cell)) else cell or None
        )
        return from_records(cells, options)
    return from_frame(*read_delimited(text, options))


def _plumed(text: str, options: ReadOptions) -> Table:
    """A restarted run repeats the header. Blanking those lines keeps the rows' numbers."""
    headers = {tuple(line.split()) for line in re.findall(r"^#! FIELDS (.*)", text, re.M)}
    if len(headers) > 1:
        raise ValueError("The file has several '#! FIELDS' lines that name different columns.")
    table = re.sub(r"^#.*", "", text.removeprefix("#! FIELDS"), flags=re.M)
    frame, options = read_delimited(table, replace(options, sep=" ", decimal="."))
    ends = {
        (end, name): {"pi": math.pi, "-pi": -math.pi, "2*pi": math.tau}.get(value) or float(value)
        for end, name, value in re.findall(r"^#! SET (min|max)_(\S+) +(\S+)", text, re.M)
    }
    periods = {name: value - ends["min", name] for (end, name), value in ends.items() if end == "max"}
    return replace(from_frame(frame, options, {"time": COUNTER}), periods=periods)


def _geo(text: str, options: ReadOptions) -> Table:
    """The table has a column for each sample, and the lines above it describe the samples."""
    head, _, body = text.partition(_GEO_BEGIN)
    body = body.partition(_GEO_END)[0]
    if body.strip().count("\n") < 1:
        raise ValueError(
            "This series matrix has no table of values. GEO has them in the supplementary files."
        )
    frame, options = read_delimited("\n" * head.count("\n") + body, replace(options, sep="\t", header=None))
    # Probes may be named by numbers.
    frame.isetitem(0, frame.iloc[:, 0].map(lambda cell: cell if isinstance(cell, str) else f"{cell:.0f}"))
    samples = list(frame.columns[1:])
    table = from_frame(frame, replace(options, transpose=True), {}, frame.columns[0])
    described: dict[str, dict[str, str]] = {}
    for field, *cells in csv.reader(re.findall(r"^!Sample_(.*)", head, re.M), delimiter="\t"):
        for sample, cell in zip(samples, cells, strict=False):
            name, _, value = (
                cell.partition(": ") if field.startswith("characteristics") else (field, "", cell)
            )
            if value and field.startswith(("characteristics", "title", "source_name")):
                described.setdefault(name, {})[sample] = value
    sheet = pd.DataFrame(described, index=table.names).reset_index(drop=True)
    annotations = pd.concat([table.annotations, sheet], axis=1)
    table.notes.append(f"Read GEO's table of {count(len(samples), 'sample')}, each as a point.")
    return replace(table, annotations=annotations.set_axis(distinct_names(annotations.columns), axis=1))
