"""Results as text for a terminal."""

import shutil
import sys
import textwrap
from pathlib import Path
from typing import Any

import pandas as pd

from torchid.cli.findings import data_read

_INDENT = 13


def plain(text: object) -> str:
    """One line that the terminal can print, and in which a file's text can't act as a control code."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(text).split()))
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def describe(summary: dict[str, Any], out: Path | None) -> str:
    """One file's findings, then what was read, the notes, and where the results are."""
    rows = [*summary["findings"].items(), *data_read(summary).items()]
    rows += [("note", note) for note in summary["notes"]]
    lines = [plain(summary["file"]), *(_wrapped(title, text) for title, text in rows)]
    if out:
        lines.append(f"  {'Report':<{_INDENT - 2}}{plain(out / 'report.html')}")
    return "\n".join(lines)


def overview(summaries: list[dict[str, Any]]) -> pd.DataFrame:
    """A row for each file, without the columns that no file has."""
    rows = []
    for summary in summaries:
        low, high = summary.get("interval", (None, None))
        variance = {name: scores["variance explained"] for name, scores in summary.get("quality", {}).items()}
        rows.append(
            {
                "file": summary["file"],
                "points": summary.get("n_points"),
                "features": summary.get("n_features"),
                "dimension": summary.get("dimension"),
                "low": low,
                "high": high,
                "segments": summary.get("segments", {}).get("n_segments"),
                "map_variance": variance.get("map"),
                "tree_variance": variance.get("tree"),
                "shape": summary.get("tree", {}).get("shape"),
                "branches": summary.get("tree", {}).get("n_branches"),
                "error": summary.get("error"),
            }
        )
    counts = dict.fromkeys(["points", "features", "segments", "branches"], "Int64")
    return pd.DataFrame(rows).astype(counts).dropna(axis=1, how="all")


def describe_many(summaries: list[dict[str, Any]], out: Path | None) -> str:
    """The table of several files, then whatever each left out or has to note."""
    cells = overview(summaries).astype(object)
    if "error" in cells:
        cells["error"] = cells["error"].mask(cells["error"].notna(), "failed")
    cells = cells.map(
        lambda cell: "" if pd.isna(cell) else f"{cell:.2f}" if type(cell) is float else plain(cell)
    )
    width = max(len("file"), *cells["file"].str.len())
    cells["file"] = cells["file"].str.ljust(width)
    lines = [cells.rename(columns={"file": "file".ljust(width), "error": ""}).to_string(index=False)]
    for summary in summaries:
        if "error" not in summary:
            rows = [
                (title, text) for title, text in data_read(summary).items() if title in ("labels", "left out")
            ]
            rows += [(part, summary["findings"][part]) for part in summary["skipped"] | summary["failed"]]
            rows += [("note", note) for note in summary["notes"]]
            lines += ["", plain(summary["file"]), *(_wrapped(*row) for row in rows)] if rows else []
    return "\n".join([*lines, "", f"The results are in {plain(out)}"] if out else lines)


def _wrapped(title: str, text: str) -> str:
    width = min(110, max(40, shutil.get_terminal_size((110, 24)).columns))
    heading = f"  {title.capitalize()}".ljust(_INDENT)
    return textwrap.fill(plain(text), width, initial_indent=heading, subsequent_indent=" " * _INDENT)
