"""report.html: one page that needs no other file, no network and no script."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from matplotlib.figure import Figure

from torchid.cli.analysis import Analysis
from torchid.cli.findings import data_read, explain

# Part: (heading, how to read its figure).
_SECTIONS = {
    "dimension": (
        "Dimension against scale",
        "The dimension seen in neighbourhoods of growing radius. Noise raises the left end; curvature and "
        "the data's edges move the right end. A level stretch between them is the dimension to trust. The "
        "curve runs low for high dimensions, which the estimate corrects for.",
    ),
    "segments": (
        "Segments",
        "A segment is a set of points that share a local dimension. Separate clusters of equal dimension "
        "are one segment. These dimensions come from the nearest neighbours alone, as the left end of the "
        "curve over scales does: noise raises them, and high ones come out too low.",
    ),
    "map": (
        "Elastic map",
        "An elastic sheet is bent through the data and then laid flat. Each point is drawn at its nearest "
        "place on the sheet.",
    ),
    "tree": (
        "Metro map",
        "A tree is grown through the middle of the data. Each circle's area shows how many points are "
        "nearest to that node, and its colours their labels or, without labels, their branch. Read distances "
        "along the lines; the angles mean nothing. Even a shapeless cloud gets a tree, so a short twig "
        "may be chance.",
    ),
}
_QUALITY = (
    "The fits beside the first 1, 2, ... principal components (PC). RMS distance is the typical distance "
    "from a point to its projection: lower is better. In the other rows 1 is best: QDM is the agreement of "
    "large distances, QNP the share of the 5 nearest neighbours kept, and QGC the share of a class's "
    "neighbours that are of that class."
)


def render(analysis: Analysis) -> tuple[str, dict[str, bytes]]:
    """The page, and its figures as PNG files."""
    summary = analysis.summary
    figures, sections = {}, []
    for part, draw in analysis.figures.items():
        try:
            figures[part] = _png(draw)
        except Exception as error:  # The numbers are worth having without their figure.
            summary["notes"].append(f"{part.capitalize()}: The figure could not be drawn. {explain(error)}")
            continue
        heading, guide = _SECTIONS[part]
        source = "data:image/png;base64," + base64.b64encode(figures[part]).decode()
        body = f'<img src="{source}" alt="{escape(summary["findings"][part])}">'
        sections.append(_section(heading, guide, body + (_segments(summary) if part == "segments" else "")))
    if "quality" in summary:
        sections.append(_section("Quality", _QUALITY, _quality(summary["quality"])))
    page = Template(files("torchid.cli").joinpath("report.html").read_text("utf-8")).substitute(
        title=escape(Path(summary["file"]).name),
        findings=_definitions(summary["findings"]),
        notes="".join(f"<li>{escape(note)}</li>" for note in summary["notes"]),
        sections="\n".join(sections),
        data=_definitions(data_read(summary)),
        columns=escape(", ".join(summary["columns"])),
        footer=escape(
            "torchid {version}, seed {seed}, on {device}".format_map(summary | summary["settings"])
        ),
    )
    return page, figures


def _png(draw: Callable[[Any], Any]) -> bytes:
    # A bare Figure needs no display, and leaves pyplot's state alone.
    figure, image = Figure(figsize=(7.5, 5.5)), io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(figure.add_subplot())
        figure.savefig(image, format="png", dpi=150, bbox_inches="tight")
    return image.getvalue()


def _section(heading: str, guide: str, body: str) -> str:
    return f"<section><h2>{heading}</h2><p>{escape(guide)}</p>{body}</section>"


def _definitions(entries: dict[str, str]) -> str:
    return "".join(f"<dt>{title.capitalize()}</dt><dd>{escape(text)}</dd>" for title, text in entries.items())


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f'<th scope="col">{escape(cell)}</th>' for cell in header)
    body = "".join(
        f'<tr><th scope="row">{escape(name)}</th>{"".join(f"<td>{escape(cell)}</td>" for cell in cells)}</tr>'
        for name, *cells in rows
    )
    return f'<div class="scroll" tabindex="0"><table><thead><tr>{head}</tr></thead>{body}</table></div>'


def _segments(summary: dict[str, Any]) -> str:
    segments, header = summary["segments"], ["Segment", "Points", "Dimension", "Interval"]
    found = zip(segments["sizes"], segments["dimensions"], segments["intervals"], strict=True)
    rows = [
        [str(i), f"{size:,}", f"{dimension:.2f}", f"{low:.2f} to {high:.2f}"]
        for i, (size, dimension, (low, high)) in enumerate(found)
    ]
    if "classes" in segments:
        header.append("Largest classes")
        for row, size, classes in zip(rows, segments["sizes"], segments["classes"], strict=True):
            row.append(", ".join(f"{name} ({n / size:.0%})" for name, n in list(classes.items())[:3]))
    return _table(header, rows)


def _quality(quality: dict[str, dict[str, float]]) -> str:
    def cell(criterion: str, value: float) -> str:
        return "" if math.isnan(value) else f"{value:#.4g}" if criterion == "RMS distance" else f"{value:.2f}"

    criteria = next(iter(quality.values()))
    rows = ((name, *(cell(name, scores[name]) for scores in quality.values())) for name in criteria)
    return _table(("", *quality), rows)
